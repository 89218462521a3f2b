"""Block-scaled tensors as checkpoints hold them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ._float_scales import FP8, by_block
from ._library import TABLES

Device = torch.device | str | int
T = TypeVar("T")


class Format(NamedTuple):
    number: int  # Its value in the C API.
    block: int
    per_byte: int
    code_dtype: torch.dtype
    scale_dtype: torch.dtype
    has_global_scale: bool
    usual_recipe: str | None  # None if nothing is quantized to it.

    def bytes_for(self, values: int) -> int:
        """About what they take when packed: their codes, and a byte for each block."""
        return values // self.per_byte + values // self.block


_TORCH_TYPES = {
    "e2m1": torch.float4_e2m1fn_x2,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
    "f32": torch.float32,
}
FORMATS: dict[str, Format] = {
    row["name"]: Format(
        number=row["value"],
        block=row["block_cols"],
        per_byte=8 // row["bits"],
        code_dtype=_TORCH_TYPES[row["element"]],
        scale_dtype=_TORCH_TYPES[row["scale_type"]],
        has_global_scale=row["has_global_scale"],
        usual_recipe=row["usual_recipe"],
    )
    for row in TABLES["formats"]
}
FORMAT_NAMES = {layout.number: name for name, layout in FORMATS.items()}


def choose(table: Mapping[T, object], key: T, name: str) -> T:
    """`key`, if the table has it."""
    if key not in table:
        raise ValueError(f"{name} is {key!r}, but must be one of {', '.join(map(repr, table))}")
    return key


def format_of(name: str) -> Format:
    return FORMATS[name if name in FORMATS else choose(FORMATS, name, "format")]


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def whole_blocks(cols: slice, length: int, format: str) -> range:
    kept, block = range(length)[cols], format_of(format).block
    if kept.step != 1 or kept.start % block or len(kept) % block:
        raise ValueError(f"columns {kept.start}:{kept.stop} are not a run of {format}'s blocks of {block}")
    return kept


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Values [..., K] with blocks along K. Codes and scales are uint8, or PyTorch's own types for the format.

    In "fp8" they are a matrix, whose scales are floats: one for all of it, for each row, or for each tile.
    """

    format: str
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    divides: bool = False  # Whether the global scale is a divisor.
    tiled: bool = False  # Whether the scales are in the 128 x 4 layout.

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, row_bytes = self.codes.shape
        return (*leading, row_bytes * format_of(self.format).per_byte)

    def to(self, device: Device) -> "Quantized":
        def move(tensor: Tensor) -> Tensor:  # PyTorch cannot copy all of its one-byte types.
            return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).to(device).view(tensor.dtype)

        scale = None if self.global_scale is None else self.global_scale.to(device)
        return dataclasses.replace(self, codes=move(self.codes), scales=move(self.scales), global_scale=scale)

    def part(self, rows: slice = slice(None), cols: slice = slice(None)) -> "Quantized":
        """A view of some rows, and of a run of whole blocks."""
        if self.tiled:
            raise ValueError("tiled scales cannot be cut; quantize with tiled=False")
        kept, layout = whole_blocks(cols, self.shape[-1], self.format), format_of(self.format)
        scales = by_block(self.scales, self.shape, "scales") if self.format == FP8 else self.scales
        return dataclasses.replace(
            self,
            codes=self.codes[..., rows, kept.start // layout.per_byte : kept.stop // layout.per_byte],
            scales=scales[..., rows, kept.start // layout.block : kept.stop // layout.block],
        )


class Matrix(Protocol):
    """A `Quantized` matrix, or one in a checkpoint that `to` will read."""

    @property
    def format(self) -> str: ...
    @property
    def divides(self) -> bool: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def to(self, device: Device) -> Quantized: ...
    def part(self, rows: slice = ..., cols: slice = ...) -> "Matrix": ...


class Part(NamedTuple):
    """One matrix of a module, with its bias."""

    weight: Matrix
    bias: Tensor | None = None


class Expert(NamedTuple):
    gate: Matrix | None  # [intermediate, hidden], or None if the expert has no gate.
    up: Matrix  # [intermediate, hidden]
    down: Matrix  # [hidden, intermediate]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @classmethod
    def from_parts(cls, parts: Sequence[tuple[Matrix, Tensor | None]]) -> "Expert":
        *_, up, down = parts
        gate = parts[0] if len(parts) > 2 else (None, None)
        return cls(gate[0], up[0], down[0], gate[1], up[1], down[1])

    def parts(self) -> list[Part]:
        """The gate if there is one, then up and down."""
        rest = [Part(self.up, self.up_bias), Part(self.down, self.down_bias)]
        return rest if self.gate is None else [Part(self.gate, self.gate_bias), *rest]


def empty_matrix(
    format: str, rows: int, cols: int, divides: bool, device: Device = "cpu", pinned: bool = False
) -> Quantized:
    layout = format_of(format)
    empty = functools.partial(torch.empty, device=device, pin_memory=pinned)
    return Quantized(
        format,
        empty(rows, cols // layout.per_byte, dtype=torch.uint8),
        empty(rows, cols // layout.block, dtype=torch.float32 if format == FP8 else torch.uint8),
        empty((), dtype=torch.float32) if layout.has_global_scale else None,
        divides,
    )
