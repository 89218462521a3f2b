"""The steps around grouped products, with their gradients: one kernel each on a GPU, and otherwise PyTorch's own.

`slots` has each row's slot, and `places` each slot's row. -1 is none.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ._activations import FUNCTIONS, ExpertActivation, Situ
from ._autograd import call, needs_backward, register
from ._ops import OPS

_UNGATED, _APART, _HALVES, _INTERLEAVED = range(4)


def _takes_kernels(tensor: Tensor) -> bool:
    """A traced or exported program would not keep the functions below, and so would lose their gradients."""
    return tensor.is_cuda and not needs_backward(False)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        rows: Tensor = call(OPS.gather_rows.no_grad, tokens, slots, places.shape[1], None, None)[0]
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return call(OPS.combine_rows.no_grad, grad, *ctx.saved_tensors, None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, slots, places)
        sums: Tensor = call(OPS.combine_rows.no_grad, rows, places, weights)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, slots, places = ctx.saved_tensors
        to_rows, dots = call(OPS.gather_rows.no_grad, grad, slots, places.shape[1], weights, rows)
        return to_rows, dots.where(places >= 0, 0), None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor | None, slots: Tensor | None, options: tuple[Any, ...]
    ) -> Tensor:
        ctx.save_for_backward(first, second, slots)
        ctx.options = options
        hidden: Tensor = call(OPS.activate.no_grad, first, second, slots, None, *options)[0]
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        to_first, to_second = call(OPS.activate.no_grad, *ctx.saved_tensors, grad, *ctx.options)
        return to_first, to_second if ctx.needs_input_grad[1] else None, None, None


def gather(tokens: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    if _takes_kernels(tokens):
        rows: Tensor = _Gather.apply(tokens, slots, places)
        return rows
    # Unlike indexing by token, this has a gradient that needs no atomics. Dead slots go to a spare last row.
    return tokens.new_zeros(slots.shape[0] + 1, tokens.shape[1]).index_put((places.long(),), tokens[:, None])[:-1]


def combine(rows: Tensor, weights: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    if _takes_kernels(rows):
        sums: Tensor = _Combine.apply(rows, weights, slots, places)
        return sums
    return (pad(rows, (0, 0, 0, 1))[places] * weights.where(places >= 0, 0)[..., None]).sum(1).to(rows.dtype)


def gate_and_up(joined: Tensor, interleaves: bool) -> Sequence[Tensor]:
    return joined.unflatten(1, (-1, 2)).unbind(2) if interleaves else joined.chunk(2, 1)


def activate(
    activation: ExpertActivation, products: Sequence[Tensor], slots: Tensor | None = None, interleaves: bool = False
) -> Tensor:
    """`products` may have gate and up joined in one. A row whose slot is -1 gets zeros."""
    is_joined = activation.gated and len(products) == 1
    if not _takes_kernels(products[0]):
        values = activation.apply(gate_and_up(products[0], interleaves) if is_joined else products)
        return values if slots is None else values.where(slots[:, None] >= 0, 0)
    layout = (_INTERLEAVED if interleaves else _HALVES) if is_joined else _APART if activation.gated else _UNGATED
    function, situ = FUNCTIONS[activation.function], activation.situ or Situ(0.0)
    options = (layout, function, *activation.swiglu, activation.clamp_after, *situ)
    hidden: Tensor = _Activate.apply(products[0], products[1] if layout == _APART else None, slots, options)
    return hidden


def _fake_gather(
    input: Tensor, slots: Tensor, top_k: int, weights: Tensor | None, others: Tensor | None
) -> tuple[Tensor, Tensor]:
    dots = input.new_empty((0,) if others is None else (input.shape[0], top_k), dtype=torch.float32)
    return input.new_empty(slots.shape[0], input.shape[1]), dots


def _fake_combine(input: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return input.new_empty(places.shape[0], input.shape[1])


def _fake_activate(
    first: Tensor, second: Tensor | None, slots: Tensor | None, grad: Tensor | None, layout: int, *_: Any
) -> tuple[Tensor, Tensor]:
    cols = first.shape[1] // (2 if grad is None and layout >= _HALVES else 1)
    return first.new_empty(first.shape[0], cols), first.new_empty(
        (0,) if grad is None or second is None else first.shape
    )


register("gather_rows", _fake_gather)
register("combine_rows", _fake_combine)
register("activate", _fake_activate)
