"""The steps around grouped products, with their gradients: one kernel each on a GPU, and PyTorch's own on the CPU.

Autograd's would take several passes for each, and atomics or a sort, since it cannot know that no row has two slots.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ._activations import FUNCTIONS, ExpertActivation, Situ
from ._autograd import call, register
from ._ops import OPS

_UNGATED, _APART, _HALVES, _INTERLEAVED = range(4)


def _taken(values: Tensor, indices: Tensor) -> Tensor:
    """An index of -1 gives zeros."""
    return pad(values, (0, 0, 0, 1))[indices]


def _gathered(values: Tensor, slots: Tensor, top_k: int) -> Tensor:
    if not values.is_cuda:
        return _taken(values, slots // top_k)
    rows: Tensor = call(OPS.gather_rows.no_grad, values, slots, top_k, None, None)[0]
    return rows


def _combined(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    if rows.is_cuda:
        sums: Tensor = call(OPS.combine_rows.no_grad, rows, places, weights)
        return sums
    terms = _taken(rows, places)
    if weights is None:
        return terms.sum(1)
    sums = (terms * weights.where(places >= 0, 0)[..., None]).sum(1)
    # Inside a function, a cast that changes nothing makes torch.compile's gradients 0.
    return sums if sums.dtype == rows.dtype else sums.to(rows.dtype)


class Gather(torch.autograd.Function):
    """`slots` has each row's slot, and `places` each slot's row. -1 is none."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _gathered(tokens, slots, places.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _combined(grad, ctx.saved_tensors[0], None), None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, slots, places)
        return _combined(rows, places, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, slots, places = ctx.saved_tensors
        if grad.is_cuda:
            to_rows, dots = call(OPS.gather_rows.no_grad, grad, slots, places.shape[1], weights, rows)
        else:
            to_rows = _gathered(grad, slots, places.shape[1]) * _taken(weights.reshape(-1, 1), slots)
            dots = (_taken(rows, places).float() * grad[:, None]).sum(-1)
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


def gate_and_up(joined: Tensor, interleaves: bool) -> Sequence[Tensor]:
    return joined.unflatten(1, (-1, 2)).unbind(2) if interleaves else joined.chunk(2, 1)


def activate(
    activation: ExpertActivation, products: Sequence[Tensor], slots: Tensor | None = None, interleaves: bool = False
) -> Tensor:
    """`products` may have gate and up joined in one. A row whose slot is -1 gets zeros."""
    is_joined = activation.gated and len(products) == 1
    if not products[0].is_cuda:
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
