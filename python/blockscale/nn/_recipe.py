"""A linear layer, with or without a norm before it, as three block-scaled products.

Blocks lie along what each product sums over, so every operand is quantized twice from its unquantized values:

    output      = input (rows)     x weight (rows)
    grad_input  = grad (rows)      x weight (columns)
    grad_weight = grad (columns)   x input (columns)

The weight and the gradient go to each product unquantized, since Hopper's quantizes and folds them in one pass. So no
copy of the weight is kept between the passes, unless the caller keeps one for a step's microbatches.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._autograd import call, register
from .._first_use import test_at_first_use
from .._formats import FORMATS
from .._library import TABLES
from .._ops import OPS
from .functional import Normalized, Unquantized, column_scales_shape, matmul, norm_backward, norm_quantize

_TILE_READING_MAJORS = {row["sm"] // 10 for row in TABLES["architectures"] if row["reads_tiled_scales"]}


class Options(NamedTuple):
    grad_format: str
    fold: bool
    trains_weight: bool
    kept_weight: Normalized | None = None
    normalization: str | None = None
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    f32_intermediate: bool = False


@functools.cache
def _reads_tiles(index: int) -> bool:
    return torch.cuda.get_device_capability(index)[0] in _TILE_READING_MAJORS


def _gpu_reads_tiles(index: int) -> bool:
    return _reads_tiles(index)


_gpu_reads_tiles._dynamo_marked_constant = True  # type: ignore[attr-defined]


def tiles_scales(like: Tensor) -> bool:
    """Blackwell's MMAs read tiled scales in place, and would copy linear ones before every product."""
    return like.is_cuda and _gpu_reads_tiles(like.get_device())


# The floats are spelt out: torch.compile(dynamic=True) fails on a default one that it meets in two autograd functions.
def quantize_operand(values: Tensor, rowwise: bool, columnwise: bool, tiled: bool = False) -> Normalized:
    return norm_quantize(values, normalization=None, eps=1.0, rowwise=rowwise, columnwise=columnwise, tiled=tiled)


_kept_weights = WeakIdKeyDictionary()


def weight_for_microbatch(weight: Tensor, is_first: bool | None) -> Normalized | None:
    """Both quantized forms, made at a step's first microbatch. A fused optimizer leaves no other sign of a step."""
    if torch.compiler.is_compiling():
        return None
    if is_first is None:
        if _kept_weights:
            _kept_weights.pop(weight, None)
        return None
    state = weight._version, weight.data_ptr()
    if is_first or _kept_weights.get(weight, (None,))[0] != state:
        _kept_weights[weight] = state, quantize_operand(weight, True, True, tiles_scales(weight))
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
        ctx.options, kept = options, options.kept_weight and options.kept_weight.rowwise
        ctx.tiled = tiles_scales(input)
        if gamma is None:
            if input.is_cuda:
                test_at_first_use(input.get_device())
            by_rows = (kept.codes, kept.scales) if kept else (weight, None)
            arguments = input, *by_rows, bias, options.trains_weight, options.fold, ctx.tiled
            results: tuple[Tensor, Tensor, Tensor] = call(OPS.mxfp8_linear.no_grad, *arguments)
            ctx.save_for_backward(weight, *results[1:])
            return results[0]
        y = norm_quantize(
            input,
            gamma,
            beta,
            normalization=options.normalization,
            eps=options.eps,
            zero_centered_gamma=options.zero_centered_gamma,
            f32_intermediate=options.f32_intermediate,
            columnwise=options.trains_weight,
            tiled=ctx.tiled,
        )
        columns = [None, None] if y.columnwise is None else [y.columnwise.codes, y.columnwise.scales]
        ctx.save_for_backward(weight, *columns, input, gamma, y.rsigma, y.mean)
        return product(y.rowwise, kept or Unquantized("mxfp8", weight), input.dtype, options.fold, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, codes, scales, *of_norm = ctx.saved_tensors
        for_input, _, for_bias, for_gamma, for_beta, _ = ctx.needs_input_grad
        grad_format, fold, trains_weight, kept = ctx.options[:4]
        goes_on = for_input or for_gamma or for_beta
        by_columns = (None, None) if not goes_on else kept.columnwise[1:3] if kept else (weight, None)
        operands = (*by_columns, *((codes, scales) if trains_weight else (None, None)))
        choices = FORMATS[grad_format].number, fold, ctx.tiled, weight.dtype
        grad_input, grad_weight = call(OPS.mxfp8_linear_backward.no_grad, grad, *operands, *choices)
        grad_bias = grad_gamma = grad_beta = None
        if goes_on and of_norm:
            grad_input, grad_gamma, grad_beta = norm_backward(
                grad_input, *of_norm, zero_centered_gamma=ctx.options.zero_centered_gamma
            )
        if for_bias:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        gradients = grad_input if goes_on else None, grad_weight if trains_weight else None, grad_bias
        return *gradients, grad_gamma, grad_beta if for_beta else None, None


def _fake_linear(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    keeps_columns: bool,
    fold: bool,
    tiled: bool,
) -> tuple[Tensor, ...]:
    blocks = column_scales_shape(math.prod(input.shape[:-1]), input.shape[-1], tiled)
    columns = [input.new_empty(shape if keeps_columns else (0,), dtype=torch.uint8) for shape in (input.shape, blocks)]
    return input.new_empty(*input.shape[:-1], weight.shape[0]), *columns


def _fake_linear_backward(
    grad: Tensor, weight: Tensor | None, weight_scales: Tensor | None, codes: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    return (
        grad.new_empty((0,) if weight is None else (*grad.shape[:-1], weight.shape[1])),
        grad.new_empty((0,) if codes is None else (grad.shape[-1], codes.shape[-1]), dtype=others[-1]),
    )


register("mxfp8_linear", _fake_linear)
register("mxfp8_linear_backward", _fake_linear_backward)
