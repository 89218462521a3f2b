"""Checks the matrices to be packed, brings them to the device that packs, and describes them to the library.

A layer has hundreds of matrices, and a GPU packs one in microseconds. So each tensor is asked little, and the text of
an error is made only when it is raised.
"""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from . import _library as c
from ._float_scales import FP8, by_block
from ._formats import FORMATS, Matrix, Part, Quantized, describe

_CPU = torch.device("cpu")


def _row_bytes(matrix: Tensor) -> int:
    return 0 if matrix.is_contiguous() else matrix.stride(0) * matrix.itemsize


def _fill(struct: c.Matrix, matrix: Quantized, shape: tuple[int, ...], global_scale: int | None) -> None:
    struct.format = FORMATS[matrix.format].number
    struct.scale_layout = matrix.tiled
    struct.rows, struct.cols = shape
    struct.codes = matrix.codes.data_ptr()
    struct.codes_stride_bytes = _row_bytes(matrix.codes)
    struct.scales = matrix.scales.data_ptr()
    struct.scales_stride_bytes = _row_bytes(matrix.scales)
    struct.global_scale = global_scale
    struct.global_scale_divides = matrix.divides


def c_matrix(matrix: Quantized) -> c.Matrix:
    """It points into the tensors, in which each row must be contiguous."""
    struct = c.Matrix()
    _fill(struct, matrix, matrix.shape, None if matrix.global_scale is None else matrix.global_scale.data_ptr())
    return struct


def _has_separate_rows(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) == 2 and strides[1] == 1 and strides[0] >= tensor.shape[1]


def _byte_rows(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself, if the library can read its rows where they are."""
    if tensor.device == device and (tensor.is_contiguous() or _has_separate_rows(tensor)):
        return tensor
    return tensor.view(torch.uint8).to(device).contiguous()


def _not_bytes(tensor: Tensor, own: torch.dtype, shape: Sequence[int], name: str) -> ValueError:
    return ValueError(f"{name} is {describe(tensor)}, but must be {list(shape)} of torch.uint8 or {own}")


def _check_floats(tensor: Tensor | None, count: int, name: str, suffix: str) -> None:
    if tensor is not None and (not tensor.is_floating_point() or tensor.numel() != count):
        wanted = f"{count} floating-point value{'s' * (count != 1)}"
        raise ValueError(f"{name}{suffix} is {describe(tensor)}, but must be {wanted}")


def _fetch(device: torch.device, source: Matrix, name: str, shape: tuple[int, int], format: str) -> Quantized:
    """Checks all that the library cannot see through a pointer. The global scale stays where it is."""
    if not hasattr(source, "divides"):
        raise TypeError(f"{name} is a {type(source).__name__}, but must be Quantized; see blockscale.quantize")
    if source.shape != shape or source.format != format:
        raise ValueError(f"{name} is {source.format} {list(source.shape)}, but must be {format} {list(shape)}")
    weight, layout = source if isinstance(source, Quantized) else source.to(device), FORMATS[format]
    codes, scales = weight.codes, weight.scales
    if format == FP8:  # The library prepares these on the host.
        scales = by_block(scales.cpu(), shape, f"{name}.scales").contiguous()
    else:
        rows, blocks = shape[0], shape[1] // layout.block
        wanted: tuple[int, ...] = (rows, blocks)
        if weight.tiled:
            scales, wanted = scales.flatten(), (512 * -(-rows // 128) * -(-blocks // 4),)
        if scales.dtype not in (torch.uint8, layout.scale_dtype) or scales.shape != wanted:
            raise _not_bytes(scales, layout.scale_dtype, wanted, f"{name}.scales")
        scales = _byte_rows(scales, device)
    if codes.dtype not in (torch.uint8, layout.code_dtype):
        raise _not_bytes(codes, layout.code_dtype, codes.shape, f"{name}.codes")
    codes = _byte_rows(codes, device)
    _check_floats(weight.global_scale, 1, name, ".global_scale")
    if codes is weight.codes and scales is weight.scales:
        return weight
    return Quantized(format, codes, scales, weight.global_scale, weight.divides, weight.tiled)


@torch.no_grad()
def _gather_on_host(tensors: Sequence[Tensor | None], counts: Iterable[int]) -> tuple[Tensor, list[int | None]]:
    """All the values in float32, and each tensor's address among them. One copy fetches them from a GPU."""
    given = [tensor for tensor in tensors if tensor is not None]
    if len({(tensor.device, tensor.dtype) for tensor in given}) > 1:
        given = [tensor.to(_CPU, torch.float32) for tensor in given]
    joined = torch._utils._flatten_dense_tensors(given) if given else torch.empty(0, device=_CPU)
    values = joined.to(_CPU, torch.float32).contiguous()
    address = values.data_ptr()
    addresses: list[int | None] = []
    for tensor, count in zip(tensors, counts, strict=True):
        addresses.append(None if tensor is None else address)
        address += 0 if tensor is None else 4 * count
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
            _check_floats(part.bias, rows, name, "'s bias")
        self._global_scales, scales = _gather_on_host([one.global_scale for one in self._weights], [1] * len(parts))
        self._biases, biases = _gather_on_host([part.bias for part in parts], [rows for rows, _ in shapes])
        self._matrices, self.linears = c.array(c.Matrix, len(parts)), c.array(c.Linear, len(parts))
        for matrix, weight, shape, scale in zip(self._matrices, self._weights, shapes, scales, strict=True):
            _fill(matrix, weight, shape, scale)
        for linear, address, bias in zip(self.linears, c.addresses(self._matrices), biases, strict=True):
            linear.weight, linear.bias = address, bias
