"""The kernels behind `blockscale.nn`. None of them records a gradient."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import call, register
from .._first_use import test_at_first_use
from .._formats import FORMAT_NAMES, FORMATS, Quantized, choose, format_of
from .._ops import DIVIDING_RECIPES, OPS, RECIPES, recipe_or_usual

__all__ = ["ColumnQuantized", "Normalized", "Unquantized", "matmul", "norm_backward", "norm_quantize"]

_KINDS = {"RMSNorm": 0, "LayerNorm": 1, None: 2}
_TILED, _DIVIDES, _COLUMNWISE = 8, 16, 32


class ColumnQuantized(NamedTuple):
    """MXFP8 values [..., K] in blocks of 32 rows, as uint8. Linear scales are [ceil(rows / 32), K]."""

    format: str
    codes: Tensor
    scales: Tensor
    tiled: bool = False


class Unquantized(NamedTuple):
    """Values [..., K] that `matmul` itself quantizes to an MXFP8 format, along their rows or down their columns."""

    format: str
    values: Tensor
    columnwise: bool = False


Operand = Quantized | ColumnQuantized | Unquantized


class Normalized(NamedTuple):
    """What was not asked for, or does not apply, is None."""

    rowwise: Quantized | None
    columnwise: ColumnQuantized | None
    rsigma: Tensor | None
    mean: Tensor | None
    sum: Tensor | None  # input + residual


def norm_quantize(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    normalization: str | None = "RMSNorm",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    f32_intermediate: bool = False,
    residual: Tensor | None = None,
    format: str = "mxfp8",
    rowwise: bool = True,
    columnwise: bool = False,
    tiled: bool = False,
    recipe: str | None = None,
    global_scale: Tensor | None = None,
) -> Normalized:
    """Normalises the last dimension and quantizes the result in one pass. `normalization=None` only quantizes."""
    kind = _KINDS[choose(_KINDS, normalization, "normalization")]
    if (weight is None) != (normalization is None):
        raise ValueError(
            f"weight is {'missing' if weight is None else 'given'}, but normalization is {normalization!r}"
        )
    recipe = recipe_or_usual(format, recipe)
    divides = recipe in DIVIDING_RECIPES
    tensors = _detached(input, residual, weight, bias, global_scale)
    layout = (format_of(format).number, tiled, RECIPES[recipe], divides, rowwise, columnwise)
    total, rsigma, mean, codes, scales, column_codes, column_scales = call(
        OPS.norm.no_grad, *tensors, kind, eps, zero_centered_gamma, f32_intermediate, *layout
    )
    return Normalized(
        Quantized(format, codes, scales, global_scale, divides, tiled) if rowwise else None,
        ColumnQuantized(format, column_codes, column_scales, tiled) if columnwise else None,
        None if normalization is None else rsigma,
        mean if normalization == "LayerNorm" else None,
        None if residual is None else total,
    )


def norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    rsigma: Tensor,
    mean: Tensor | None = None,
    *,
    zero_centered_gamma: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the input, and in float32 of the weight and the bias. A `mean` makes it LayerNorm's."""
    tensors = _detached(grad, input, weight, rsigma, mean)
    grad_input, grad_weight, grad_bias = call(OPS.norm_backward.no_grad, *tensors, zero_centered_gamma)
    return grad_input, grad_weight, None if mean is None else grad_bias


def matmul(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    c: Tensor | None = None,
    beta: float = 1.0,
    dtype: torch.dtype = torch.bfloat16,
    group_sizes: Tensor | None = None,
    fold: bool = False,
) -> Tensor:
    """alpha * a @ b.T + beta * c + bias. Sums run along blocks, so a column-wise operand counts as transposed.

    `group_sizes` cuts the rows that `a` stores. With a row-wise `a`, `b` is a stack with a matrix for each group. With
    both column-wise, each size is rounded up to whole blocks of 32, and the result is a stack.

    `fold` lets MXFP8 run on Hopper's FP8 tensor cores, and is not exact.
    """
    left = _operand(a, "a")
    if left[0].is_cuda:
        test_at_first_use(left[0].device.index)
    arguments = (*left, *_operand(b, "b"), *_detached(bias, c), group_sizes, alpha, beta, fold, dtype)
    output: Tensor = call(OPS.matmul.no_grad, *arguments)
    return output


def _detached(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    if not torch.is_grad_enabled():
        return tensors
    return tuple(tensor.detach() if isinstance(tensor, Tensor) else tensor for tensor in tensors)


def _operand(matrix: Operand, name: str) -> tuple[Tensor, Tensor | None, Tensor | None, int]:
    if isinstance(matrix, Unquantized):
        if not isinstance(matrix.values, Tensor):
            raise TypeError(f"{name}.values is a {type(matrix.values).__name__}, but must be a tensor")
        values = matrix.values.detach() if torch.is_grad_enabled() else matrix.values
        return values, None, None, format_of(matrix.format).number + _COLUMNWISE * matrix.columnwise
    if not isinstance(matrix, Quantized | ColumnQuantized):
        raise TypeError(f"{name} is a {type(matrix).__name__}, but must be Quantized, ColumnQuantized or Unquantized")
    flags = format_of(matrix.format).number + _TILED * matrix.tiled
    if isinstance(matrix, ColumnQuantized):
        return matrix.codes, matrix.scales, None, flags + _COLUMNWISE
    return matrix.codes, matrix.scales, _detached(matrix.global_scale)[0], flags + _DIVIDES * matrix.divides


def _tiles_shape(lines: int, blocks: int) -> tuple[int]:
    return (512 * ((lines + 127) // 128) * ((blocks + 3) // 4),)


def column_scales_shape(rows: int, cols: int, tiled: bool) -> tuple[int, ...]:
    blocks = (rows + 31) // 32
    return _tiles_shape(cols, blocks) if tiled else (blocks, cols)


def _fake_norm(input: Tensor, residual: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    *_, kind, _, _, _, format, tiled, _, _, rowwise, columnwise = arguments
    layout = FORMATS[FORMAT_NAMES[format]]
    *leading, cols = input.shape
    rows = math.prod(leading)

    def make(wanted: bool, shape: Any, dtype: torch.dtype = torch.uint8) -> Tensor:
        return input.new_empty(shape if wanted else (0,), dtype=dtype)

    return (
        make(residual is not None, input.shape, input.dtype),
        make(kind != _KINDS[None], leading, torch.float32),
        make(kind == _KINDS["LayerNorm"], leading, torch.float32),
        make(rowwise, (*leading, cols // layout.per_byte)),
        make(rowwise, _tiles_shape(rows, cols // layout.block) if tiled else (*leading, cols // layout.block)),
        make(columnwise, input.shape),
        make(columnwise, column_scales_shape(rows, cols, tiled)),
    )


def _fake_norm_backward(
    grad: Tensor, input: Tensor, gamma: Tensor, rsigma: Tensor, mean: Tensor | None, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    cols = input.shape[-1]
    return input.new_empty(input.shape), rsigma.new_empty(cols), rsigma.new_empty(0 if mean is None else cols)


def _fake_matmul(*arguments: Any) -> Tensor:
    a, _, _, a_flags, b, _, _, b_flags, _, _, sizes, *_, dtype = arguments
    groups = () if sizes is None else sizes.shape
    n = b.shape[-1] if b_flags & _COLUMNWISE else math.prod(b.shape[len(groups) : -1])
    output: Tensor = a.new_empty(*((*groups, a.shape[-1]) if a_flags & _COLUMNWISE else a.shape[:-1]), n, dtype=dtype)
    return output


register("norm", _fake_norm)
register("norm_backward", _fake_norm_backward)
register("matmul", _fake_matmul)
