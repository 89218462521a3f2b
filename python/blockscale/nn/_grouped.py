"""The recipe of `_recipe.py` for a stack of weights, each with its own rows.

Every group's rows are a multiple of 32, so that no column-wise block holds two groups' values. The products are
PyTorch's grouped ones, on operands that are expanded exactly.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from .._dispatch import grouped_mm_type, zero_where_empty
from .._formats import FORMATS
from .._ops import dequantize
from ._recipe import quantize_operand
from .functional import ColumnQuantized


def _expand(matrix: Any) -> Tensor:
    dtype = grouped_mm_type(matrix.codes)
    if not isinstance(matrix, ColumnQuantized):
        return dequantize(matrix, dtype)
    scales = (matrix.scales.to(torch.int16) << 7).view(torch.bfloat16)  # E8M0 is the exponent field of BF16.
    layout = FORMATS[matrix.format]
    elements = matrix.codes.view(layout.code_dtype).to(dtype)
    return (elements.view(len(scales), layout.block, -1) * scales[:, None]).view(elements.shape)


def _expand_weights(weights: Tensor, along_inputs: bool) -> Tensor:
    """They are quantized as they lie in memory, which for some families is [experts, in, out]."""
    if not weights.is_contiguous() and weights.mT.is_contiguous():
        return _expand_weights(weights.mT, not along_inputs).mT
    quantized = quantize_operand(weights, along_inputs, not along_inputs)
    return _expand(quantized.rowwise if along_inputs else quantized.columnwise)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, grad_format: str, trains_weights: bool
    ) -> Tensor:
        x = quantize_operand(rows, True, trains_weights)
        columns = (None, None) if x.columnwise is None else (x.columnwise.codes, x.columnwise.scales)
        ctx.save_for_backward(weights, ends, *columns)
        ctx.grad_format, ctx.trains_weights = grad_format, trains_weights
        with torch.autocast(rows.device.type, enabled=False):
            return grouped_mm(_expand(x.rowwise), _expand_weights(weights, True).mT, offs=ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, ends, codes, scales = ctx.saved_tensors
        for_rows, for_weights = ctx.needs_input_grad[0], ctx.trains_weights
        quantized = quantize_operand(grad, for_rows, for_weights, ctx.grad_format)
        to_rows = to_weights = None
        with torch.autocast(grad.device.type, enabled=False):
            if for_rows:
                to_rows = grouped_mm(_expand(quantized.rowwise), _expand_weights(weights, False), offs=ends)
            if for_weights:
                rows = _expand(ColumnQuantized("mxfp8", codes, scales))
                to_weights = zero_where_empty(grouped_mm(_expand(quantized.columnwise).T, rows, offs=ends), ends)
        return to_rows, to_weights, None, None, None


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, grad_format: str) -> Tensor:
    """`weights` is [groups, out, in], and the last of `ends` is the number of rows."""
    output: Tensor = _Grouped.apply(rows, weights, ends, grad_format, torch.is_grad_enabled() and weights.requires_grad)
    return output.to(rows.dtype)  # Inside the function, a cast that changes nothing makes torch.compile's gradients 0.
