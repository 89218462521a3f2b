"""A GEMM's data and reference, and the two ways to compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bench import reference
from bench.contenders import c_api
from bench.contenders.packed import HostLinears, Packed
from bench.data import Linears, empty_linears, fill_with_gaussians
from bench.gemm.cases import Gemm
from bench.timing import COPIES


@dataclass(frozen=True)
class Problem:
    gemm: Gemm
    linears: Linears
    decoded: Tensor  # bfloat16 [groups, n, k]
    inputs: Tensor  # bfloat16 [COPIES, rows, k]
    expected: Tensor  # float32 [COPIES, rows, n]


@dataclass(frozen=True)
class Product:
    run: Callable[[Tensor, int], Tensor]  # Takes the input and the copy of the weights.
    kernel: str | None = None
    slack: float = 1


def seeded_problem(gemm: Gemm, device: str) -> Problem:
    generator = torch.Generator(device).manual_seed(0)
    linears = empty_linears(gemm.format, gemm.groups, gemm.n, gemm.k, device)
    fill_with_gaussians(linears, 1.0, generator)
    decoded = torch.stack([linears.decode(group) for group in range(gemm.groups)])
    inputs = torch.randn(COPIES, gemm.rows, gemm.k, generator=generator, device=device).bfloat16()
    expected = [(rows.view(gemm.groups, gemm.m, gemm.k).float() @ decoded.mT).flatten(0, 1) for rows in inputs]
    return Problem(gemm, linears, decoded.bfloat16(), inputs, torch.stack(expected))


def _group_sizes(problem: Problem) -> Tensor:
    return problem.inputs.new_full((problem.gemm.groups,), problem.gemm.m, dtype=torch.int32)


def ours(problem: Problem, copies: int, library: Path) -> Product:
    gemm, is_grouped = problem.gemm, problem.gemm.groups > 1
    description = c_api.GemmDesc(
        device=c_api.FIRST_GPU if problem.inputs.is_cuda else c_api.CPU,
        format=c_api.FORMATS[gemm.format],
        dtype=c_api.BF16,
        n=gemm.n,
        k=gemm.k,
        groups=gemm.groups if is_grouped else 0,
        activations=c_api.ACTIVATIONS[gemm.activations],
    )
    packed, host = Packed(library, "gemm", description, problem.inputs.device), HostLinears(problem.linears)
    described = [host.describe(group) for group in range(gemm.groups)]
    packed.pack((c_api.Linear * gemm.groups)(*(linear.contents for linear in described)), copies)
    launch, sizes = packed.launcher(gemm.rows), _group_sizes(problem)

    def run(rows: Tensor, copy: int) -> Tensor:
        output, group_sizes = rows.new_empty(gemm.rows, gemm.n), sizes.data_ptr() if is_grouped else None
        launch(
            c_api.GemmArgs(m=gemm.rows, input=rows.data_ptr(), output=output.data_ptr(), group_sizes=group_sizes), copy
        )
        return output

    return Product(run, packed.kernel(gemm.rows), reference.FP8_PRODUCT_SLACK if gemm.activations == "fp8" else 1)


def bf16(problem: Problem, copies: int) -> Product:
    weights = [problem.decoded.clone().mT for _ in range(copies)]
    if problem.gemm.groups == 1:
        return Product(lambda rows, copy: rows @ weights[copy][0])
    ends = _group_sizes(problem).cumsum(0, dtype=torch.int32)
    return Product(lambda rows, copy: torch._grouped_mm(rows, weights[copy], offs=ends))
