"""A checkpoint's block-scaled weights, through the library's reader."""

import ctypes
import dataclasses
import itertools
import os
from typing import Any, NamedTuple

import torch

from . import _library as c
from ._float_scales import BLOCK, Tile
from ._formats import FORMAT_NAMES, Device, Quantized, empty_matrix, whole_blocks
from ._sources import c_matrix

_MOST_PINNED_VALUES = 1 << 26


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """Part of a matrix in a file. Nothing is read before `to`."""

    _files: c.Handle = dataclasses.field(repr=False)
    name: str
    index: int
    format: str
    divides: bool
    rows: range
    cols: range
    transposed: bool = False  # Whether the file holds its transpose, which only FP8 under one scale allows.

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.cols)

    def part(self, rows: slice = slice(None), cols: slice = slice(None)) -> "StoredMatrix":
        kept = whole_blocks(cols, len(self.cols), self.format)
        return dataclasses.replace(self, rows=self.rows[rows], cols=self.cols[kept.start : kept.stop])

    def transpose(self) -> "StoredMatrix":
        return dataclasses.replace(self, rows=self.cols, cols=self.rows, transposed=True)

    def _read_transposed(self) -> Quantized:
        width = -(-self.rows.stop // BLOCK) * BLOCK
        stored = dataclasses.replace(self, rows=self.cols, cols=range(width), transposed=False).to("cpu")
        codes = stored.codes.T[self.rows.start : self.rows.stop : self.rows.step].contiguous()
        return Quantized(self.format, codes, stored.scales[0, 0]).part()

    def to(self, device: Device) -> Quantized:
        if self.transposed:
            return self._read_transposed().to(device)
        # PyTorch keeps pinned memory for the next matrix, and a GPU copies from it several times as fast.
        pinned = torch.device(device).type == "cuda" and len(self.rows) * len(self.cols) <= _MOST_PINNED_VALUES
        matrix = empty_matrix(self.format, len(self.rows), len(self.cols), self.divides, pinned=pinned)
        args = c.ReadArgs(
            name=self.name.encode(),
            index=self.index,
            first_row=self.rows.start if self.rows else 0,
            row_step=self.rows.step,
            first_col=self.cols.start,
            output=ctypes.pointer(c_matrix(matrix)),
        )
        c.checkpoint_read(self._files, args)
        return matrix.to(device)

    def __deepcopy__(self, _: Any) -> "StoredMatrix":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle cannot hold the open files, so it holds the matrix itself."""
        matrix = self.to("cpu")
        return Quantized, (matrix.format, matrix.codes, matrix.scales, matrix.global_scale, matrix.divides)


class StoredWeight(NamedTuple):
    matrices: list[StoredMatrix]  # One, or one for each expert of a stack.
    is_stack: bool
    tensors: list[str]  # The codes, the scales and any global scale.
    dialect: str
    tile: Tile  # What each of the file's scales covers.


class Checkpoint:
    """A Hugging Face model folder, a .safetensors file or a .gguf file, in any dialect that the command reads."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = c.Handle("checkpoint_close")
        c.checkpoint_open(os.fsencode(path), self._files)
        names = ctypes.POINTER(ctypes.c_char_p)()
        c.checkpoint_names(self._files, names)
        listed = itertools.takewhile(bool, (names[index] for index in itertools.count()))
        # Of the quantized weights, as each is named when it is not quantized.
        self.names: list[str] = [name.decode() for name in listed]

    def __getitem__(self, name: str) -> StoredWeight:
        """Raises NotImplementedError if the weight is sound but in none of the formats."""
        found = c.StoredWeight()
        c.checkpoint_describe(self._files, name.encode(), found)
        layout = FORMAT_NAMES[found.format], bool(found.global_scale_divides), range(found.rows), range(found.cols)
        tensors = found.codes_tensor, found.scales_tensor, found.global_scale_tensor
        return StoredWeight(
            [StoredMatrix(self._files, name, index, *layout) for index in range(max(found.stack, 1))],
            found.stack > 0,
            [tensor.decode() for tensor in tensors if tensor],
            found.dialect.decode(),
            (found.tile_rows, found.tile_cols),
        )
