"""Gradients through packed weights on the CPU: one matrix at a time is decoded, and PyTorch multiplies by it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._activations import ExpertActivation
from ._ops import dequantize
from ._packing import DECLARED, Packed, Spec


def _decoder(spec: Spec, packed: Tensor, tag: int) -> Callable[[int], tuple[Tensor, Tensor | None]]:
    """Gives a matrix in the activations' type, with its float32 bias."""
    weights = Packed(spec, packed, tag)

    def decode(index: int) -> tuple[Tensor, Tensor | None]:
        weight, bias = weights.unpack(index)
        return dequantize(weight, spec.dtype), bias

    return decode


# These two are ops so that a compiler need not look inside.
@torch.library.custom_op("blockscale::cpu_linear_backward", mutates_args=(), device_types="cpu")
def linear_backward(grad: Tensor, group_sizes: Tensor | None, packed: Tensor, key: int) -> Tensor:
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


@torch.library.custom_op("blockscale::cpu_moe_backward", mutates_args=(), device_types="cpu")
def moe_backward(
    grad: Tensor,
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    packed: Tensor,
    shared_weights: Tensor | None,
    key: int,
) -> tuple[Tensor, Tensor, Tensor]:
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
    of_shared = factors.new_empty(0) if shared_weights is None else to_shared
    return to_input.to(input.dtype).view(input.shape), to_factors.view(topk_weights.shape), of_shared
