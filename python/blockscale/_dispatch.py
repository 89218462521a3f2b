"""Sorts a layer's slots by expert for grouped products, and adds up their results, with no read on the host."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad


def grouped_mm_type(like: Tensor) -> torch.dtype:
    """Only in BF16 does PyTorch's grouped product compile, and leave its sizes on a GPU. Most CPUs are slow in it."""
    return torch.bfloat16 if like.is_cuda or torch.compiler.is_compiling() else torch.float32


def zero_where_empty(stack: Tensor, ends: Tensor) -> Tensor:
    """On Blackwell, PyTorch's grouped product leaves the gradient of a group without rows unwritten."""
    return stack.masked_fill((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


def _copies(values: Tensor, tokens: Tensor) -> Tensor:
    """A row of `values` for each of `tokens`. The index past the last gives zeros."""
    return pad(values, (0, 0, 0, 1)).index_select(0, tokens)


# Gathering and combining are each other's gradient. Autograd's own would need atomics or a sort, and several more passes.
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _copies(input, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return embedding_bag(ctx.saved_tensors[0], grad, mode="sum"), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, factors: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """`factors` has one for each row."""
        ctx.save_for_backward(rows, factors, tokens)
        return embedding_bag(places, rows, mode="sum", per_sample_weights=factors[places].to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, factors, tokens = ctx.saved_tensors
        copies = _copies(grad, tokens)
        to_factors = (copies * rows).sum(1, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return copies * factors[:, None].to(rows.dtype), to_factors, None, None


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
        self.sizes = (counts + padding)[:experts].int()
        self._tokens = ids.new_full((self.rows,), len(ids) // topk_ids.shape[-1])
        self._tokens.index_copy_(0, places, order // topk_ids.shape[-1])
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
        """Each slot's token in its row, and zeros elsewhere."""
        rows: Tensor = _Gather.apply(input.reshape(-1, input.shape[-1]), self._tokens, self._places)
        return rows

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in the rows' type."""
        sums: Tensor = _Combine.apply(rows, self.of_slots(weights.float())[:, 0], self._tokens, self._places)
        return sums
