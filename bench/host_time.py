"""How long blockscale_moe_run keeps the host, in microseconds, with ctypes' own time included."""

import argparse
from pathlib import Path

import torch

from bench import reference
from bench.cases import Cell, Model
from bench.contenders.base import Sources
from bench.contenders.blockscale import Blockscale
from bench.data import seeded_batches, seeded_weights
from bench.timing import host_us

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--library", type=Path, default=Path(__file__).parents[1] / "build/lib/libblockscale.so")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    weights = seeded_weights(Model("small", 32, 4, 512, 512, "mxfp4"), options.device)
    layer = Blockscale(weights, Sources(options.library), copies=1)
    for tokens in (1, 64):
        batch = seeded_batches(Cell(weights.model, tokens), 1, options.device)[0]
        output = torch.empty_like(batch.hidden_states)
        us = host_us(layer.bare_call(batch, output), options.device)
        reference.checked_error(output, reference.layer(weights, [batch])[0])
        print(f"{tokens} tokens: {us} us")
