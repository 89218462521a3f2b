"""The jobs that a worker runs on the GPU. One shape's weights stay there, in every contender's form, for all its M."""

import functools
import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from bench import floors, reference
from bench.contenders import OURS, OURS_PORTABLE
from bench.contenders.base import Settings
from bench.data import empty_linears, fill_with_gaussians
from bench.gemm.base import Contender, Packed
from bench.gemm.cases import DENSE_PEER, GROUPED_PEER, Gemm
from bench.measure import Measurement, release_memory, start_cuda
from bench.timing import COPIES, Pace, time_after_kernel, time_burst

# Each is imported on first use, so that a missing one fails alone.
_CLASSES = {
    OURS: "ours.Blockscale",
    OURS_PORTABLE: "ours.Portable",
    DENSE_PEER: "bf16.Bf16",
    GROUPED_PEER: "bf16.Bf16",
    "humming": "humming.Humming",
    "marlin": "marlin.Marlin",
}


def _find(name: str) -> type[Contender]:
    module, kind = _CLASSES[name].split(".")
    return cast("type[Contender]", getattr(importlib.import_module(f"{__package__}.{module}"), kind))


@dataclass(frozen=True)
class _Problem:
    inputs: Tensor  # bfloat16 [COPIES, rows, k]
    expected: Tensor  # float32 [COPIES, rows, n]

    def checked_error(self, outputs: Sequence[Tensor], slack: float) -> float:
        """Call i had input i % COPIES. Those that share an input are checked at once, as there can be hundreds."""
        return max(
            reference.checked_error(torch.stack(list(outputs[at::COPIES])), self.expected[at], slack)
            for at in range(min(COPIES, len(outputs)))
        )


class _Shape:
    def __init__(self, gemm: Gemm, device: str) -> None:
        self._linears = empty_linears(gemm.format, gemm.groups, gemm.n, gemm.k, device)
        fill_with_gaussians(self._linears, 1.0, torch.Generator(device).manual_seed(0))
        self._decoded = torch.stack([self._linears.decode(group) for group in range(gemm.groups)])
        self._problems: dict[int, _Problem] = {}
        self._contenders: dict[str, Contender] = {}
        self._copies: dict[int, list[Packed]] = {}  # by the id of the first

    def problem(self, m: int) -> _Problem:
        if m not in self._problems:
            self._problems.clear()
            (groups, _, k), device = self._decoded.shape, self._decoded.device
            generator = torch.Generator(device).manual_seed(1)
            inputs = torch.randn(COPIES, groups * m, k, generator=generator, device=device).bfloat16()
            expected = [(rows.view(groups, m, k).float() @ self._decoded.mT).flatten(0, 1) for rows in inputs]
            self._problems[m] = _Problem(inputs, torch.stack(expected))
        return self._problems[m]

    def contender(self, name: str) -> Contender:
        if name not in self._contenders:
            self._contenders[name] = _find(name)(self._linears)
        return self._contenders[name]

    def copies(self, packed: Packed, count: int) -> list[Packed]:
        copies = self._copies.setdefault(id(packed), [packed])
        copies += [{name: tensor.clone() for name, tensor in packed.items()} for _ in range(count - len(copies))]
        return copies


_resident: dict[str, _Shape] = {}


def _load(gemm: Gemm, device: str) -> _Shape:
    if gemm.case not in _resident:
        _resident.clear()
        release_memory()
        _resident[gemm.case] = _Shape(gemm, device)
    return _resident[gemm.case]


def time_gemm(
    name: str, gemm: Gemm, settings: Settings, pace: Pace, after_kernel: bool = False, device: str = "cuda"
) -> Measurement:
    """Every call of the burst has its own copy of the weights. They take turns on the inputs."""
    start_cuda()
    shape, calls = (
        _load(gemm, device),
        pace.copies(gemm.traffic_bytes, gemm.weight_bytes + gemm.output_bytes, gemm.flops),
    )
    problem, product = shape.problem(gemm.m), shape.contender(name).prepare(gemm, settings)
    inputs, copies = list(problem.inputs), shape.copies(product.packed, calls)
    timer = time_after_kernel if after_kernel else functools.partial(time_burst, reuse_memory=True)
    us, outputs = timer(lambda index: [product.run(inputs[index % COPIES], copies[index])], calls, pace)
    return Measurement(us, problem.checked_error([output for (output,) in outputs], product.slack), product.kernel)


@functools.cache
def time_read(size_bytes: int, pace: Pace) -> tuple[float, float]:
    """Back to back, and after an ordinary kernel."""
    start_cuda()
    return floors.read_us(size_bytes, pace), floors.read_us(size_bytes, pace, after_kernel=True)


def version(name: str) -> str:
    return _find(name).version()


def choices(name: str, gemm: Gemm, searching: bool) -> list[Settings]:
    return _find(name).choices(gemm, searching)


def compile_kernel(name: str, gemm: Gemm, settings: Settings) -> None:
    os.setpriority(os.PRIO_PROCESS, 0, 19)  # The process that times must not wait for a core.
    _find(name).compile(gemm, settings)
