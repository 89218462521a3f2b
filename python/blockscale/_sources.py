"""Checks the matrices to be packed, brings them to the device that packs, and describes them to the library."""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from . import _library as c
from ._float_scales import FP8, by_block
from ._formats import FORMATS, Matrix, Part, Quantized, describe

_CPU = torch.device("cpu")


def _row_bytes(matrix: Tensor) -> int:
    strides = matrix.stride()
    return strides[0] * matrix.itemsize if len(strides) == 2 and matrix.shape[0] > 1 else 0


def c_matrix(matrix: Quantized) -> c.Matrix:
    """It points into the tensors, in which each row must be contiguous."""
    layout, (rows, row_bytes) = FORMATS[matrix.format], matrix.codes.shape
    return c.Matrix(
        format=layout.number,
        scale_layout=matrix.tiled,
        rows=rows,
        cols=row_bytes * layout.per_byte,
        codes=matrix.codes.data_ptr(),
        codes_stride_bytes=_row_bytes(matrix.codes),
        scales=matrix.scales.data_ptr(),
        scales_stride_bytes=_row_bytes(matrix.scales),
        global_scale=None if matrix.global_scale is None else matrix.global_scale.data_ptr(),
        global_scale_divides=matrix.divides,
    )


def _byte_rows(tensor: Tensor, own: torch.dtype, shape: tuple[int, ...], name: str, device: torch.device) -> Tensor:
    if tensor.dtype not in (torch.uint8, own) or tensor.shape != shape:
        raise ValueError(f"{name} is {describe(tensor)}, but must be {list(shape)} of torch.uint8 or {own}")
    strides = tensor.stride()
    if strides[-1] == 1 and tensor.device == device and (len(shape) == 1 or strides[0] >= shape[1]):
        return tensor
    return tensor.view(torch.uint8).to(device).contiguous()


def _check_floats(tensor: Tensor | None, count: int, name: str) -> None:
    if tensor is not None and (not tensor.is_floating_point() or tensor.numel() != count):
        raise ValueError(f"{name} is {describe(tensor)}, but must be {count} floating-point value{'s' * (count != 1)}")


def _fetch(device: torch.device, source: Matrix, name: str, shape: tuple[int, int], format: str) -> Quantized:
    """Checks all that the library cannot see through a pointer. The global scale stays where it is."""
    if not hasattr(source, "divides"):
        raise TypeError(f"{name} is a {type(source).__name__}, but must be Quantized; see blockscale.quantize")
    if (source.format, source.shape) != (format, shape):
        raise ValueError(f"{name} is {source.format} {list(source.shape)}, but must be {format} {list(shape)}")
    weight, layout = source if isinstance(source, Quantized) else source.to(device), FORMATS[format]
    rows, blocks = shape[0], shape[1] // layout.block
    if format == FP8:  # The library prepares these on the host.
        scales = by_block(weight.scales.cpu(), shape, f"{name}.scales").contiguous()
    else:
        wanted = (512 * -(-rows // 128) * -(-blocks // 4),) if weight.tiled else (rows, blocks)
        given = weight.scales.flatten() if weight.tiled else weight.scales
        scales = _byte_rows(given, layout.scale_dtype, wanted, f"{name}.scales", device)
    codes = _byte_rows(weight.codes, layout.code_dtype, weight.codes.shape, f"{name}.codes", device)
    _check_floats(weight.global_scale, 1, f"{name}.global_scale")
    if codes is weight.codes and scales is weight.scales:
        return weight
    return Quantized(format, codes, scales, weight.global_scale, weight.divides, weight.tiled)


@torch.no_grad()
def _gather_on_host(tensors: Sequence[Tensor | None]) -> tuple[Tensor, list[int | None]]:
    """All the values in float32, and each tensor's address among them. One copy fetches them from a GPU."""
    given = [tensor for tensor in tensors if tensor is not None]
    if len({(tensor.device, tensor.dtype) for tensor in given}) > 1:
        given = [tensor.to(_CPU, torch.float32) for tensor in given]
    joined = torch._utils._flatten_dense_tensors(given) if given else torch.empty(0, device=_CPU)
    values = joined.to(_CPU, torch.float32).contiguous()
    address = values.data_ptr()
    addresses: list[int | None] = []
    for tensor in tensors:
        addresses.append(None if tensor is None else address)
        address += 0 if tensor is None else 4 * tensor.numel()
    return values, addresses


class Sources:
    """`linears` point into tensors that this holds. A GPU packs if it has room for those, and else the host does."""

    def __init__(
        self,
        parts: Sequence[Part],
        names: Sequence[str],
        shapes: Sequence[tuple[int, int]],
        formats: Sequence[str],
        device: torch.device,
    ) -> None:
        def fetch_all(to: torch.device) -> list[Quantized]:
            arguments = functools.partial(_fetch, to), [part.weight for part in parts], names, shapes, formats
            # Another thread would not be on the caller's CUDA stream.
            if len(parts) == 1 or any(isinstance(part.weight, Quantized) for part in parts):
                return list(map(*arguments))
            with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
                return list(pool.map(*arguments))

        try:
            self._weights = fetch_all(device)
        except torch.OutOfMemoryError:
            self._weights = fetch_all(_CPU)
        for part, name, (rows, _) in zip(parts, names, shapes, strict=True):
            _check_floats(part.bias, rows, f"{name}'s bias")
        self._global_scales, scales = _gather_on_host([weight.global_scale for weight in self._weights])
        self._biases, biases = _gather_on_host([part.bias for part in parts])
        self.linears: list[c.Linear] = []
        for weight, scale, bias in zip(self._weights, scales, biases, strict=True):
            matrix = c_matrix(weight)
            matrix.global_scale = scale
            self.linears.append(c.Linear(weight=ctypes.pointer(matrix), bias=bias))
