"""Sorts a layer's slots by expert for grouped products, and adds up their results, with no read on the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._rows import combine, gather


def grouped_mm_type(like: Tensor) -> torch.dtype:
    """Only in BF16 does PyTorch's grouped product compile, and leave its sizes on a GPU. Most CPUs are slow in it."""
    return torch.bfloat16 if like.is_cuda or torch.compiler.is_compiling() else torch.float32


def zero_where_empty(stack: Tensor, ends: Tensor) -> Tensor:
    """On Blackwell, PyTorch's grouped product leaves the gradient of a group without rows unwritten."""
    return stack.masked_fill((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


class Dispatch:
    """Each slot has a row, but for the dead ones, whose id is outside the layer."""

    def __init__(self, topk_ids: Tensor, experts: int, alignment: int = 1) -> None:
        """Each expert's rows are padded to a multiple of `alignment`."""
        ids = topk_ids.flatten().long()
        ids, order = ids.where((ids >= 0) & (ids < experts), experts).int().sort(stable=True)
        counts = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)).diff()
        padding = pad(-counts % alignment, (1, 0))
        places = torch.arange(len(ids), device=ids.device) + padding.cumsum(0)[ids]
        is_live = ids < experts
        self.rows = -(-(len(ids) + experts * (alignment - 1)) // alignment) * alignment
        self.sizes = (counts + padding[1:]).int()
        self.slots = ids.new_full((self.rows,), -1).index_copy_(0, places, order.where(is_live, -1).int())
        self._places = torch.empty_like(ids).index_copy_(0, order, places.where(is_live, -1).int())
        self._places = self._places.view(-1, topk_ids.shape[-1])

    def ends(self) -> Tensor:
        """The offsets of `grouped_mm`. The last group takes all rows that are left, or they would stay unwritten."""
        ends = self.sizes.cumsum(0, dtype=torch.int32)
        ends[-1:].fill_(self.rows)
        return ends

    def experts_of_rows(self) -> Tensor:
        rows = torch.arange(self.rows, dtype=torch.int32, device=self.sizes.device)
        return torch.searchsorted(self.ends(), rows, right=True)

    def of_slots(self, values: Tensor) -> Tensor:
        """A column with each live slot's value in its row, and zeros elsewhere."""
        return pad(values.flatten(), (0, 1))[self.slots, None]

    def gather(self, input: Tensor) -> Tensor:
        """Each live slot's token in its row, and zeros elsewhere."""
        return gather(input.reshape(-1, input.shape[-1]), self.slots, self._places)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in the rows' type."""
        return combine(rows, weights.reshape(self._places.shape).float(), self.slots, self._places)
