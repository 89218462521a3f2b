"""How long blockscale_moe_run keeps the host, in microseconds. A call with no tokens shows what ctypes adds."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import reference
from bench.cases import Cell, Model
from bench.contenders.base import Sources
from bench.contenders.blockscale import Blockscale
from bench.data import seeded_batches, seeded_weights
from bench.timing import host_us


def measure(model: Model, token_counts: Sequence[int], library: Path, device: str) -> dict[int, float]:
    weights = seeded_weights(model, device)
    layer = Blockscale(weights, Sources(library), copies=1)
    times = {}
    for tokens in token_counts:
        batch = seeded_batches(Cell(model, tokens), 1, device)[0]
        output = torch.empty_like(batch.hidden_states)
        times[tokens] = host_us(layer.bare_call(batch, output), device)
        reference.checked_error(output, reference.layer(weights, [batch])[0])
    return {0: host_us(layer.bare_call(batch, output[:0]), device)} | times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--library", type=Path, default=Path(__file__).parents[1] / "build/lib/libblockscale.so")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    small = Model("small", 32, 4, 512, 512, "mxfp4")
    for count, us in measure(small, (1, 64, 1024), options.library, options.device).items():
        print(f"{count} tokens: {us} us")
