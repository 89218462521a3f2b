"""The recipe of `_recipe.py` for a stack of weights, each with its own rows.

Every group's rows are a multiple of 32, so that no column-wise block holds two groups' values.
"""

from typing import Any

import torch
from torch import Tensor

from ._layers import BLOCK
from ._recipe import Options, product, quantize_operand
from .functional import ColumnQuantized, Unquantized


def _lies_transposed(weights: Tensor) -> bool:
    """Some families store [experts, in, out]."""
    return not weights.is_contiguous() and weights.mT.is_contiguous()


def _as_operand(weights: Tensor, along_inputs: bool) -> Unquantized:
    if _lies_transposed(weights):
        return Unquantized("mxfp8", weights.mT, columnwise=along_inputs)
    return Unquantized("mxfp8", weights, columnwise=not along_inputs)


def _sums_of_groups(rows: Tensor, sizes: Tensor) -> Tensor:
    blocks = rows.reshape(-1, BLOCK, rows.shape[1]).sum(1, dtype=torch.float32)
    firsts = torch.arange(0, len(rows), BLOCK, device=rows.device)
    owners = torch.searchsorted(sizes.cumsum(0), firsts, right=True)
    return blocks.new_zeros(len(sizes) + 1, rows.shape[1]).index_put_((owners,), blocks, accumulate=True)[:-1]


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, bias: Tensor | None, sizes: Tensor, options: Options
    ) -> Tensor:
        x = quantize_operand(rows, True, options.trains_weight)
        columns = (None, None) if x.columnwise is None else (x.columnwise.codes, x.columnwise.scales)
        ctx.save_for_backward(weights, sizes, *columns)
        ctx.options = options
        return product(x.rowwise, _as_operand(weights, True), rows.dtype, options.fold, bias, sizes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, sizes, codes, scales = ctx.saved_tensors
        grad_format, fold, trains_weight = ctx.options[:3]
        to_rows = to_weights = None
        if trains_weight:
            of_grad, of_rows = Unquantized(grad_format, grad, columnwise=True), ColumnQuantized("mxfp8", codes, scales)
            # It is made as the weights lie, which spares autograd a copy. But only a first operand in E5M2 can fold.
            if _lies_transposed(weights) and grad_format == "mxfp8":
                to_weights = product(of_rows, of_grad, weights.dtype, fold, sizes=sizes).mT
            else:
                to_weights = product(of_grad, of_rows, weights.dtype, fold, sizes=sizes)
        if ctx.needs_input_grad[0]:
            to_rows = product(
                Unquantized(grad_format, grad), _as_operand(weights, False), grad.dtype, fold, sizes=sizes
            )
        return to_rows, to_weights, _sums_of_groups(grad, sizes) if ctx.needs_input_grad[2] else None, None, None


def grouped_linear(
    rows: Tensor, weights: Tensor, bias: Tensor | None, sizes: Tensor, grad_format: str, fold: bool
) -> Tensor:
    """`weights` is [groups, out, in]. Rows after the last group become zeros."""
    options = Options(grad_format, fold, torch.is_grad_enabled() and weights.requires_grad)
    output: Tensor = _Grouped.apply(rows, weights, bias, sizes, options)
    return output
