"""A GEMM's data and reference, and the two ways to compute it."""

from collections.abc import Callable
from dataclasses import dataclass

import blockscale
import torch
from torch import Tensor

from bench import reference
from bench.contenders.blockscale import activations_option, host_matrices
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


def ours(problem: Problem, copies: int) -> Product:
    gemm, matrices = problem.gemm, host_matrices(problem.linears)
    options = {"device": problem.inputs.device, "activations": activations_option(gemm.activations)}
    slack = reference.FP8_PRODUCT_SLACK if gemm.activations == "fp8" else 1
    if gemm.groups == 1:
        dense = [blockscale.QuantLinear.from_weights(matrices[0], None, **options) for _ in range(copies)]
        return Product(lambda rows, copy: dense[copy](rows), dense[0].kernel(gemm.rows), slack)
    grouped = [blockscale.GroupedLinear.from_weights(matrices, None, **options) for _ in range(copies)]
    sizes = _group_sizes(problem)
    return Product(lambda rows, copy: grouped[copy](rows, sizes), grouped[0].kernel(gemm.rows), slack)


def bf16(problem: Problem, copies: int) -> Product:
    weights = [problem.decoded.clone().mT for _ in range(copies)]
    if problem.gemm.groups == 1:
        return Product(lambda rows, copy: rows @ weights[copy][0])
    ends = _group_sizes(problem).cumsum(0, dtype=torch.int32)
    return Product(lambda rows, copy: torch._grouped_mm(rows, weights[copy], offs=ends))
