"""Sorts a layer's slots by expert for grouped products, and adds up their results, with no read on the host."""

import torch
from torch import Tensor


def grouped_mm_type(like: Tensor) -> torch.dtype:
    """Only in BF16 does PyTorch's grouped product compile, and leave its sizes on a GPU. Most CPUs are slow in it."""
    return torch.bfloat16 if like.is_cuda or torch.compiler.is_compiling() else torch.float32


def zero_where_empty(stack: Tensor, ends: Tensor) -> Tensor:
    """On Blackwell, PyTorch's grouped product leaves the gradient of a group without rows unwritten."""
    return stack.masked_fill((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


class Dispatch:
    """Each slot has a row. Dead slots, whose id is outside the layer, come after the last expert's rows."""

    def __init__(self, topk_ids: Tensor, experts: int, alignment: int = 1) -> None:
        """Each expert's rows are padded to a multiple of `alignment`."""
        ids = topk_ids.flatten().long()
        is_live = (ids >= 0) & (ids < experts)
        ids, order = ids.where(is_live, experts).sort(stable=True)
        counts = ids.new_zeros(experts + 1).scatter_add_(0, ids, torch.ones_like(ids))
        padding = -counts % alignment
        places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]
        self.rows = (len(ids) + (experts + 1) * (alignment - 1)) // alignment * alignment
        self.sizes = (counts + padding)[:experts]
        self._places = torch.empty_like(places).index_copy_(0, order, places).view(-1, topk_ids.shape[-1])
        self._is_live = is_live.view(self._places.shape)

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
        live = values.reshape(self._places.shape).masked_fill(~self._is_live, 0)
        return values.new_zeros(self.rows).index_put((self._places,), live)[:, None]

    def gather(self, input: Tensor) -> Tensor:
        """Unlike indexing by token, this has a gradient that needs no atomics, and so repeats its bits."""
        tokens = input.reshape(-1, 1, input.shape[-1])
        return input.new_zeros(self.rows, input.shape[-1]).index_put((self._places,), tokens)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in float32."""
        factors = weights.reshape(self._places.shape).float().where(self._is_live, 0)
        return (rows[self._places] * factors[..., None]).sum(1)
