"""This machine's ceilings: how fast it reads, and how fast it multiplies."""

import mmap

import torch
from torch import Tensor

from bench import command
from bench.cases import Cell
from bench.contenders.base import Call
from bench.routing import experts_used

FLAGS = {"bf16": "as-given", "int8": "int8"}


def bytes_read(cell: Cell) -> int:
    return experts_used(cell) * cell.model.expert_bytes


def read_calls(size_bytes: int, count: int) -> list[Call]:
    """Calls that only read, each its own huge pages. They race with the contenders, since the memory's rate drifts."""
    memory = mmap.mmap(-1, count * size_bytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)

    def read(words: Tensor) -> Call:
        return Call(run=lambda _: [words.sum()], finish=lambda written: written[0])

    return [read(words) for words in torch.frombuffer(memory, dtype=torch.int64).fill_(1).chunk(count)]


def gflops(threads: int, repeats: int = 2) -> dict[str, float]:
    """By the type of the activations: the best of a few runs of the `blockscale` command's probe."""
    rates = dict.fromkeys(FLAGS, 0.0)
    for activations, flag in [*FLAGS.items()] * repeats:
        flags = ["--operation=moe", "--device=cpu", "--model=qwen3-30b", "--tokens=1", f"--activations={flag}"]
        report = command.report("bench", *flags, environment={"OMP_NUM_THREADS": str(threads)})
        rates[activations] = max(rates[activations], round(report["tflops"] * 1e3, 1))
    return rates


def device_name() -> str:
    cpu = command.report("doctor")["cpu"]
    return f"{cpu['name']} ({', '.join(cpu['features'])})"
