"""The ops on packed weights: their shapes, and their gradients for everything but the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _cpu_backward
from ._autograd import call, register
from ._ops import OPS, fake_route
from ._packing import DECLARED

_ALIGNED_COLS = 8  # A GPU reads rows that start at multiples of 16 bytes.


def _fake_linear(input: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
    return input.new_empty(*input.shape[:-1], DECLARED[int(key)][0].n)


@_cpu_backward.linear_backward.register_fake
def _fake_linear_backward(grad: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], DECLARED[int(key)][0].k)


def _fake_moe(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


def _fake_moe_from_logits(
    input: Tensor, packed: Tensor, key: int, shared: Tensor | None, *routing: Any
) -> tuple[Tensor, ...]:
    return _fake_moe(input), *fake_route(*routing)


@_cpu_backward.moe_backward.register_fake
def _fake_moe_backward(
    grad: Tensor, input: Tensor, ids: Tensor, weights: Tensor, packed: Tensor, shared: Tensor | None, key: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The routing weights' gradients are float32. The shared expert's have a value for each row, or are empty."""
    to_shared = input.new_empty(0 if shared is None else shared.numel(), dtype=torch.float32)
    return input.new_empty(input.shape), to_shared.new_empty(weights.shape), to_shared


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_sizes, packed, ctx.key = inputs
    ctx.save_for_backward(group_sizes, packed)


def _keep_moe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.key, shared_weights = inputs
    ctx.save_for_backward(*tensors, shared_weights)


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not grad.is_cuda:
        return _cpu_backward.linear_backward(grad, *ctx.saved_tensors, ctx.key), None, None, None
    spec = DECLARED[ctx.key][0]
    if spec.n == 0:
        return grad.new_zeros(*grad.shape[:-1], spec.k), None, None, None
    extra = -spec.n % _ALIGNED_COLS
    rows = pad(grad, (0, extra)) if extra else grad
    return call(OPS.gpu_linear_backward.default, rows, *ctx.saved_tensors, ctx.key), None, None, None


def _moe_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, ids, weights, packed, shared = ctx.saved_tensors
    backward = OPS.gpu_moe_backward.default if grad.is_cuda else _cpu_backward.moe_backward
    to_input, to_weights, to_shared = call(backward, grad, input, ids, weights, packed, shared, ctx.key)
    gradients = (
        to_input,
        None,
        to_weights.to(weights.dtype),
        None,
        None,
        None if shared is None else to_shared.view(shared.shape).to(shared.dtype),
    )
    return gradients[: len(ctx.needs_input_grad)]


register("linear", _fake_linear, _linear_gradients, _keep_linear)
register("moe", _fake_moe, _moe_gradients, _keep_moe)
register("moe_from_logits", _fake_moe_from_logits)
register("gpu_linear_backward", _fake_linear_backward)
register("gpu_moe_backward", _fake_moe_backward)
