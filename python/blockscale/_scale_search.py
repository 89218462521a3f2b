"""Quantizes weights with the command's search of scales."""

import ctypes

from torch import Tensor

from . import _library as c
from ._formats import Quantized, choose, empty_matrix
from ._ops import DIVIDING_RECIPES, RECIPES
from ._packing import DTYPES
from ._sources import c_matrix


def quantize_searching(weight: Tensor, format: str, recipe: str, global_scale: Tensor | None) -> Quantized:
    """Each block of a matrix gets the nearby scale with the least squared error. The result is on the CPU."""
    values = weight.detach().to("cpu").contiguous()
    result = empty_matrix(format, len(values), values.shape[1], recipe in DIVIDING_RECIPES)
    if result.global_scale is not None and global_scale is not None:
        result.global_scale.copy_(global_scale)
    args = c.QuantizeArgs(
        dtype=DTYPES[choose(DTYPES, values.dtype, "dtype")],
        input=values.data_ptr(),
        output=ctypes.pointer(c_matrix(result)),
        recipe=RECIPES[recipe],
        compute_global_scale=result.global_scale is not None and global_scale is None,
    )
    c.quantize_searching(args)
    return result
