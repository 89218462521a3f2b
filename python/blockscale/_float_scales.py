"""FP8's float scales. A checkpoint has one for each tile of a matrix, and the library takes one for each block."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = "fp8"
BLOCK = 32
SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # Both multiply.

Tile = tuple[int, int]


def _side(length: int, count: int) -> int | None:
    """The last tile may be cut short, so a count can fit several sides. The usual ones come first."""
    sides = (length, 128, 32, length // max(count, 1))
    fitting = [side for side in sides if side > 0 and -(-length // side) == count]
    return fitting[0] if fitting and (fitting[0] in sides[:3] or length % count == 0) else None


def tile_of(shape: Sequence[int], scales: Sequence[int]) -> Tile | None:
    """What each scale covers of a matrix. None if scales of that shape do not tile it."""
    down = scales[0] if scales else 1
    height, width = _side(shape[0], down), _side(shape[1], torch.Size(scales[1:]).numel())
    return None if height is None or width is None else (height, width)


def fits_gpu(shape: Sequence[int], tile: Tile) -> bool:
    return tile[1] >= shape[1] or tile[0] >= shape[0] or tile[0] % BLOCK == 0


def repeated(scales: Tensor, shape: Sequence[int], tile: Tile, block: int = BLOCK) -> Tensor:
    """A float32 scale for every `block` columns of each row."""
    grid = scales.detach().float().reshape(-(-shape[0] // tile[0]), -1)
    rows = torch.arange(shape[0], device=scales.device) // tile[0]
    return grid[rows][:, torch.arange(0, shape[1], block, device=scales.device) // tile[1]]


def by_block(scales: Tensor, shape: Sequence[int], name: str) -> Tensor:
    if len(shape) != 2 or shape[1] % BLOCK:
        raise ValueError(
            f"{name} is for values of {list(shape)}, but fp8 needs a matrix whose K is a multiple of {BLOCK}"
        )
    if scales.dtype == torch.float32 and tuple(scales.shape) == (shape[0], shape[1] // BLOCK):
        return scales
    tile = tile_of(shape, scales.shape)
    if tile is None or tile[1] % BLOCK or scales.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(
            f"{name} is {scales.dtype} {list(scales.shape)}, but must be floats: one for all of {list(shape)}, for "
            f"each row, or for each tile of a multiple of {BLOCK} columns"
        )
    return repeated(scales, shape, tile)


class StoredScales(NamedTuple):
    """How a state dict holds one matrix's scales."""

    name: str = SCALE_NAMES[0]
    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = ()
    tile: Tile | None = None

    def write(self, blocks: Tensor) -> Tensor:
        """In this form if it holds them exactly, and else with the largest usual tile that does."""
        shape = rows, cols = len(blocks), blocks.shape[1] * BLOCK

        def sampled(tile: Tile, dtype: torch.dtype) -> Tensor | None:
            grid = blocks[:: tile[0], :: tile[1] // BLOCK].to(dtype).contiguous()
            return grid if torch.equal(repeated(grid, shape, tile), blocks) else None

        if self.tile is not None and (grid := sampled(self.tile, self.dtype)) is not None:
            return grid.view(self.shape)
        for tile in ((rows, cols), (1, cols), (128, 128), (32, 32)):
            if (grid := sampled(tile, torch.float32)) is not None and tile_of(shape, grid.shape) is not None:
                return grid.view(()) if grid.numel() == 1 else grid
        return blocks

    def like(self, name: str, scales: Tensor, shape: Sequence[int]) -> "StoredScales":
        """The form of these scales. If they have our shape, they have our tile."""
        is_ours = self.tile is not None and tuple(scales.shape) == self.shape
        return StoredScales(
            name, scales.dtype, tuple(scales.shape), self.tile if is_ours else tile_of(shape, scales.shape)
        )
