"""The layer in plain float32 PyTorch on decoded weights, and the check of an output against it."""

import math
from collections.abc import Callable, Sequence

import torch
from blockscale import Swiglu
from torch import Tensor

from bench.cases import Format, Model
from bench.data import Batch, Linears, Weights

MAX_ERROR = 1e-2
MAX_TOKEN_ERROR = 2e-2  # One wrong token among thousands hardly moves the error of the whole.
# Multiples of those limits for FP8 activations, which the reference does not round. One rounding to E4M3 costs 2.7e-2.
# In a layer SwiGLU makes 3.6e-2 of the first, and the second brings that to 4.5e-2. test_reference.py derives these.
FP8_PRODUCT_SLACK = 3.5
FP8_LAYER_SLACK = 6.0
# The FP8 tensor cores hold MXFP4 weights exactly. NVFP4's are rounded, which adds 2.2e-2 to each product in quadrature.
FP8_NVFP4_FACTOR = math.hypot(2.7, 2.2) / 2.7


class WrongOutputError(Exception):
    pass


def swiglu(gate_up: Tensor, form: Swiglu) -> Tensor:
    gate, up = gate_up[:, 0::2], gate_up[:, 1::2]
    if math.isfinite(form.limit):
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return gate * torch.sigmoid(form.alpha * gate) * (up + form.up_offset)


def activate(gate_up: Tensor, model: Model) -> Tensor:
    """For the forms that the presets have: only SiLU comes with a limit."""
    gate, up, limit = gate_up[:, 0::2], gate_up[:, 1::2], model.swiglu.limit
    match model.activation_function:
        case "silu" if model.clamp_after:
            return (gate * gate.sigmoid()).clamp(max=limit) * up.clamp(-limit, limit)
        case "silu":
            return swiglu(gate_up, model.swiglu)
        case "gelu_tanh":
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        case "relu2" if not model.gated:
            return gate_up.relu().square()
        case "situ" if model.situ:
            beta, linear_beta = model.situ
            return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    raise ValueError(f"no reference for the activation of {model.name}")


def fp8_slack(slack: float, format: Format) -> float:
    """One of the two slacks above, for weights in this format."""
    return slack * FP8_NVFP4_FACTOR if format == "nvfp4" else slack


def combine(slots: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows of `slots` [tokens * top_k, hidden]."""
    return (slots.view(*topk_weights.shape, -1) * topk_weights[..., None]).sum(1)


def _linear(rows: Tensor, linears: Linears, expert: int) -> Tensor:
    product = rows @ linears.decode(expert).T
    return product if linears.bias is None else product + linears.bias[expert]


def layer(
    weights: Weights, batches: Sequence[Batch], rounded: Callable[[Tensor], Tensor] = Tensor.float
) -> list[Tensor]:
    """Each batch's output, with each product's input `rounded`. They go together, so an expert is decoded once."""
    inputs = rounded(torch.cat([batch.hidden_states for batch in batches]))
    ids = torch.cat([batch.topk_ids for batch in batches])
    topk_weights = torch.cat([batch.topk_weights for batch in batches])
    output = torch.zeros_like(inputs)
    for expert in torch.unique(ids).tolist():
        token, choice = torch.where(ids == expert)
        weight = topk_weights[token, choice, None]
        rows = inputs[token] * weight if weights.model.weights_on_input else inputs[token]
        activated = rounded(activate(_linear(rows, weights.gate_up, expert), weights.model))
        product = _linear(activated, weights.down, expert)
        output.index_add_(0, token, product if weights.model.weights_on_input else product * weight)
    return list(torch.split(output, [len(batch.topk_ids) for batch in batches]))


def checked_error(output: Tensor, expected: Tensor, slack: float = 1) -> float:
    """The relative L2 error. Raises if it, or any one token's, is too large or not a number.

    Of a stack of outputs, over which `expected` is broadcast, it is the largest.
    """
    distances, lengths = (output - expected).square().sum(-1), expected.square().sum(-1)
    error = float((distances.sum(-1) / lengths.sum(-1)).max().sqrt())
    token_error = float((distances / lengths).max().sqrt())
    limit, token_limit = slack * MAX_ERROR, slack * MAX_TOKEN_ERROR
    if not (error <= limit and token_error <= token_limit):
        raise WrongOutputError(
            f"relative error {error:.2e} (limit {limit:g}), worst token {token_error:.2e} (limit {token_limit:g})"
        )
    return error
