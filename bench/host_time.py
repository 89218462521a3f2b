"""How long blockscale_moe_run keeps the host, in microseconds. The calls come from the loop in host_time.c."""

import argparse
import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import blockscale
import torch
from torch import Tensor

from bench import recording, reference
from bench.cases import Cell, Model
from bench.data import Batch, seeded_batches, seeded_weights
from bench.results import Json
from bench.timing import median_round_us

SUITE = "host_c"
SMALL = Model("small", 32, 4, 512, 512, "mxfp4")
WORKSPACE_ALIGNMENT = 256


@functools.cache
def _program() -> ctypes.CDLL:
    """It is built on the package's own headers and library."""
    package = Path(blockscale.cmake_prefix_path)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "host_time.so"
        sources = [Path(__file__).with_suffix(".c"), package / "lib/libblockscale.so.0"]
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I", package / "include", *sources, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def _call(name: str, *arguments: Tensor | int) -> None:
    function = getattr(_program(), name)
    function.restype = ctypes.c_char_p
    words = (ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else ctypes.c_int64(x) for x in arguments)
    if failure := function(*words):
        raise RuntimeError(failure.decode())


def _call_us(batch: Batch, output: Tensor, device: str) -> float:
    size = torch.zeros((), dtype=torch.int64)
    _call("workspace_bytes", len(output), size)
    memory = torch.empty(int(size) + WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=device)
    workspace = memory[-memory.data_ptr() % WORKSPACE_ALIGNMENT :]
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    arguments = (
        len(output),
        batch.hidden_states,
        batch.topk_ids,
        batch.topk_weights,
        output,
        workspace,
        int(size),
        stream,
    )
    return median_round_us(lambda count: _call("repeat", count, *arguments), device)


def measured_rows(model: Model, token_counts: Sequence[int], device: str) -> Iterator[Json]:
    """`model` is a plain SwiGLU in MXFP4, without biases."""
    weights = seeded_weights(model, device)
    sources = [part.cpu() for linears in (weights.gate_up, weights.down) for part in (linears.codes, linears.scales)]
    try:
        _call("pack", device == "cuda", model.experts, model.top_k, model.hidden, model.intermediate, *sources)
        for tokens in token_counts:
            batch = seeded_batches(Cell(model, tokens), 1, device)[0]
            output = torch.full_like(batch.hidden_states, torch.nan)
            us = _call_us(batch, output, device)
            error = reference.checked_error(output, reference.layer(weights, [batch])[0])
            yield {"suite": SUITE, "case": "blockscale_moe_run", "size": tokens, "us": us, "rel_error": round(error, 5)}
    finally:
        _program().release()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    recording.add_flags(parser)
    options = parser.parse_args()
    recording.record(measured_rows(SMALL, (1, 64, 1024), options.device), options.device, options, replacing=[SUITE])


if __name__ == "__main__":
    main()
