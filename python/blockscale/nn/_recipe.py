"""A linear layer, with or without a norm before it, as three block-scaled products.

Blocks lie along what each product sums over, so every operand is quantized twice from its unquantized values:

    output      = input (rows)     x weight (rows)
    grad_input  = grad (rows)      x weight (columns)
    grad_weight = grad (columns)   x input (columns)

The weight and the gradient go to each product unquantized, since Hopper's quantizes and folds them in one pass. So no
copy of the weight is kept between the passes, unless the caller keeps one for a step's microbatches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .functional import ColumnQuantized, Normalized, Unquantized, matmul, norm_backward, norm_quantize


class Options(NamedTuple):
    grad_format: str
    fold: bool
    trains_weight: bool
    kept_weight: Normalized | None = None
    normalization: str | None = None
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    f32_intermediate: bool = False


# The floats are spelt out: torch.compile(dynamic=True) fails on a default one that it meets in two autograd functions.
def quantize_operand(values: Tensor, rowwise: bool, columnwise: bool) -> Normalized:
    return norm_quantize(values, normalization=None, eps=1.0, rowwise=rowwise, columnwise=columnwise)


_kept_weights = WeakIdKeyDictionary()


def weight_for_microbatch(weight: Tensor, is_first: bool | None) -> Normalized | None:
    """Both quantized forms, made at a step's first microbatch. A fused optimizer leaves no other sign of a step."""
    if torch.compiler.is_compiling():
        return None
    if is_first is None:
        _kept_weights.pop(weight, None)
        return None
    state = weight._version, weight.data_ptr()
    if is_first or _kept_weights.get(weight, (None,))[0] != state:
        _kept_weights[weight] = state, quantize_operand(weight, True, True)
    return _kept_weights[weight][1]  # type: ignore[no-any-return]


def product(
    a: Any, b: Any, dtype: torch.dtype, fold: bool, bias: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    return matmul(a, b, bias, alpha=1.0, beta=0.0, dtype=dtype, group_sizes=sizes, fold=fold)


class Mxfp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        options: Options,
    ) -> Tensor:
        y = norm_quantize(
            input,
            gamma,
            beta,
            normalization=options.normalization,
            eps=options.eps,
            zero_centered_gamma=options.zero_centered_gamma,
            f32_intermediate=options.f32_intermediate,
            columnwise=options.trains_weight,
        )
        columns = (None, None) if y.columnwise is None else (y.columnwise.codes, y.columnwise.scales)
        ctx.save_for_backward(weight, *columns, None if gamma is None else input, gamma, y.rsigma, y.mean)
        ctx.options = options
        by_rows = options.kept_weight.rowwise if options.kept_weight else Unquantized("mxfp8", weight)
        return product(y.rowwise, by_rows, input.dtype, options.fold, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, codes, scales, input, gamma, rsigma, mean = ctx.saved_tensors
        for_input, _, for_bias, for_gamma, for_beta, _ = ctx.needs_input_grad
        grad_format, fold, trains_weight, kept_weight = ctx.options[:4]
        grad_input = grad_weight = grad_bias = grad_gamma = grad_beta = None
        if trains_weight:
            columns = ColumnQuantized("mxfp8", codes, scales)
            grad_weight = product(Unquantized(grad_format, grad, columnwise=True), columns, weight.dtype, fold)
        if for_input or for_gamma or for_beta:
            by_columns = kept_weight.columnwise if kept_weight else Unquantized("mxfp8", weight, columnwise=True)
            grad_input = product(Unquantized(grad_format, grad), by_columns, grad.dtype, fold)
        if grad_input is not None and gamma is not None:
            grad_input, grad_gamma, grad_beta = norm_backward(
                grad_input, input, gamma, rsigma, mean, zero_centered_gamma=ctx.options.zero_centered_gamma
            )
        if for_bias:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        return grad_input, grad_weight, grad_bias, grad_gamma, grad_beta if for_beta else None, None
