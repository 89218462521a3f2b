"""How long blockscale_moe_run keeps the host, in microseconds. The calls come from a loop in C."""

import argparse
import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import reference
from bench.cases import Cell, Model
from bench.contenders.base import Sources
from bench.contenders.blockscale import Blockscale
from bench.data import seeded_batches, seeded_weights
from bench.timing import median_round_us

# From Python, ctypes would add a microsecond to each.
REPEAT = """
int repeat(int (*call)(void*, void*), void* plan, void* arguments, int count) {
  int status = 0;
  while (status == 0 && count-- > 0) status = call(plan, arguments);
  return status;
}
"""


@functools.cache
def _compiled_loop() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "repeat.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", path], input=REPEAT, text=True, check=True)
        return ctypes.CDLL(str(path))


def _call_us(call: functools.partial[object], device: str) -> float:
    loop = _compiled_loop()
    addresses = [ctypes.cast(part, ctypes.c_void_p) for part in (call.func, *call.args)]  # type: ignore[arg-type]

    def repeat(count: int) -> None:
        if status := loop.repeat(*addresses, count):
            raise RuntimeError(f"blockscale_moe_run returned status {status}")

    return median_round_us(repeat, device)


def measure(model: Model, token_counts: Sequence[int], library: Path, device: str) -> dict[int, float]:
    weights = seeded_weights(model, device)
    layer = Blockscale(weights, Sources(library), copies=1)
    times = {}
    for tokens in token_counts:
        batch = seeded_batches(Cell(model, tokens), 1, device)[0]
        output = torch.full_like(batch.hidden_states, torch.nan)
        times[tokens] = _call_us(layer.bare_call(batch, output), device)
        reference.checked_error(output, reference.layer(weights, [batch])[0])
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--library", type=Path, default=Path(__file__).parents[1] / "build/lib/libblockscale.so")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    small = Model("small", 32, 4, 512, 512, "mxfp4")
    for count, us in measure(small, (1, 64, 1024), options.library, options.device).items():
        print(f"{count} tokens: {us} us")
