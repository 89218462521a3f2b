"""The ops on packed weights: their shapes, and their gradients for everything but the weights."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._activations import ExpertActivation
from ._autograd import register
from ._formats import Quantized
from ._ops import OPS, dequantize, fake_route
from ._packing import DECLARED, Packed, Spec

# No GPU kernel multiplies by a packed matrix's transpose. So a GPU keeps each matrix that a backward pass has used a
# second time, in the checkpoint's layout and at the same few bits a value.
_unpacked: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[Quantized, Tensor | None]]]"
_unpacked = weakref.WeakKeyDictionary()


def forget_unpacked(packed: Tensor) -> None:
    _unpacked.pop(packed.untyped_storage(), None)


def _decoder(spec: Spec, packed: Tensor, tag: int) -> Callable[[int], tuple[Tensor, Tensor | None]]:
    """Gives one matrix at a time in the activations' type, with its float32 bias."""
    weights = Packed(spec, packed, tag)
    kept = _unpacked.setdefault(packed.untyped_storage(), {}) if packed.is_cuda else None

    def decode(index: int) -> tuple[Tensor, Tensor | None]:
        if kept is None:
            weight, bias = weights.unpack(index)
        else:
            if index not in kept:
                kept[index] = weights.unpack(index, device=packed.device)
            weight, bias = kept[index]
        return dequantize(weight, spec.dtype), bias

    return decode


# These two are ops so that a compiler need not look inside. They read counts on the host.
@torch.library.custom_op("blockscale::linear_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _linear_backward(grad: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
    spec, tag = DECLARED[key]
    decode = _decoder(spec, packed, tag)
    rows = grad.reshape(grad.shape[:-1].numel(), spec.n)
    result = rows.new_zeros(len(rows), spec.k)
    start = 0
    for group, size in enumerate([len(rows)] if group_sizes is None else group_sizes.tolist()):
        end = min(start + max(size, 0), len(rows))
        if end > start:
            torch.mm(rows[start:end], decode(group)[0], out=result[start:end])
        start = end
    return result.view(*grad.shape[:-1], spec.k)


def _expert_backward(
    activation: ExpertActivation,
    matrices: list[tuple[Tensor, Tensor | None]],
    input: Tensor,
    grad: Tensor,
    factors: Tensor,
) -> tuple[Tensor, Tensor]:
    """For one expert's rows: the gradients of the input and of the routing weights, in float32."""
    *inward, (down, down_bias) = matrices
    products = [(input @ weight.T).float() + (0 if bias is None else bias) for weight, bias in inward]
    to_hidden = (grad @ down).float()
    if activation.weights_on_input:
        slopes = activation.derivatives([product * factors[:, None] for product in products])
        to_factors = (to_hidden * (slopes[0] * products[0] + slopes[1] * products[1])).sum(-1)
    else:
        slopes = activation.derivatives(products)
        to_factors = (to_hidden * activation.apply(products)).sum(-1)
        if down_bias is not None:
            to_factors += grad.float() @ down_bias
    to_hidden *= factors[:, None]
    terms = [
        ((to_hidden * slope).to(input.dtype) @ weight).float()
        for slope, (weight, _) in zip(slopes, inward, strict=True)
    ]
    return sum(terms[1:], terms[0]), to_factors


@torch.library.custom_op("blockscale::moe_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _moe_backward(
    grad: Tensor,
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    packed: Tensor,
    shared_weights: Tensor | None,
    key: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is for the shared expert's weights, in float32 and with one value for each row."""
    spec, tag = DECLARED[key]
    decode = _decoder(spec, packed, tag)
    rows, grad_rows = input.reshape(-1, spec.hidden), grad.reshape(-1, spec.hidden)
    ids, factors = topk_ids.flatten(), topk_weights.flatten().float()
    to_input = rows.new_zeros(rows.shape, dtype=torch.float32)
    to_factors, to_shared = factors.new_zeros(factors.shape), factors.new_zeros(len(rows))

    def through(expert: int, tokens: Tensor | slice, weights: Tensor) -> tuple[Tensor, Tensor]:
        count = spec.matrices_per_expert
        matrices = [decode(count * expert + part) for part in range(count)]
        activation = spec.activation(of_shared=expert == spec.experts)
        with torch.autocast(input.device.type, enabled=False):
            return _expert_backward(activation, matrices, rows[tokens], grad_rows[tokens], weights)

    ids = ids.where((ids >= 0) & (ids < spec.experts), spec.experts)
    counts = torch.bincount(ids, minlength=spec.experts + 1).tolist()
    for expert, slots in enumerate(ids.argsort(stable=True).split(counts)[:-1]):
        if len(slots):
            tokens = slots // topk_ids.shape[-1]
            to_rows, to_factors[slots] = through(expert, tokens, factors[slots])
            to_input.index_add_(0, tokens, to_rows)
    if spec.shared_intermediate:
        shared = factors.new_ones(len(rows)) if shared_weights is None else shared_weights.flatten().float()
        to_rows, to_shared = through(spec.experts, slice(None), shared)
        to_input += to_rows
    return (
        to_input.to(input.dtype).view(input.shape),
        to_factors.to(topk_weights.dtype).view(topk_weights.shape),
        to_shared,
    )


def _fake_linear(input: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
    return input.new_empty(*input.shape[:-1], DECLARED[int(key)][0].n)


@_linear_backward.register_fake
def _fake_linear_backward(grad: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], DECLARED[int(key)][0].k)


def _fake_moe(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


def _fake_moe_from_logits(
    input: Tensor, packed: Tensor, key: int, shared: Tensor | None, *routing: Any
) -> tuple[Tensor, ...]:
    return _fake_moe(input), *fake_route(*routing)


@_moe_backward.register_fake
def _fake_moe_backward(
    grad: Tensor, input: Tensor, ids: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    to_shared = input.new_empty(input.shape[:-1], dtype=torch.float32).flatten()
    return input.new_empty(input.shape), weights.new_empty(weights.shape), to_shared


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_sizes, packed, ctx.key = inputs
    ctx.save_for_backward(group_sizes, packed)


def _keep_moe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.key, shared_weights = inputs
    ctx.save_for_backward(*tensors, shared_weights)


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return OPS.linear_backward(grad, *ctx.saved_tensors, ctx.key), None, None, None


def _moe_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, shared = ctx.saved_tensors
    to_input, to_weights, to_shared = OPS.moe_backward(grad, *tensors, shared, ctx.key)
    gradients = (
        to_input,
        None,
        to_weights,
        None,
        None,
        None if shared is None else to_shared.view(shared.shape).to(shared.dtype),
    )
    return gradients[: len(ctx.needs_input_grad)]


register("linear", _fake_linear, _linear_gradients, _keep_linear)
register("moe", _fake_moe, _moe_gradients, _keep_moe)
register("moe_from_logits", _fake_moe_from_logits)
