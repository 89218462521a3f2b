"""The layer in plain float32 PyTorch on decoded weights, and the check of an output against it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.cases import Swiglu
from bench.data import Batch, Linears, Weights

MAX_ERROR = 1e-2
MAX_TOKEN_ERROR = 2e-2  # One wrong token among thousands hardly moves the error of the whole.


class WrongOutputError(Exception):
    pass


def swiglu(gate_up: Tensor, form: Swiglu) -> Tensor:
    gate, up = gate_up[:, 0::2], gate_up[:, 1::2]
    if form.limit is not None:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return gate * torch.sigmoid(form.alpha * gate) * (up + form.up_offset)


def combine(slots: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows of `slots` [tokens * top_k, hidden]."""
    return (slots.view(*topk_weights.shape, -1) * topk_weights[..., None]).sum(1)


def _linear(rows: Tensor, linears: Linears, expert: int) -> Tensor:
    product = rows @ linears.decode(expert).T
    return product if linears.bias is None else product + linears.bias[expert]


def layer(weights: Weights, batches: Sequence[Batch]) -> list[Tensor]:
    """Each batch's output. They go through together, so that an expert is decoded once."""
    inputs = torch.cat([batch.hidden_states for batch in batches]).float()
    ids = torch.cat([batch.topk_ids for batch in batches])
    topk_weights = torch.cat([batch.topk_weights for batch in batches])
    output = torch.zeros_like(inputs)
    for expert in torch.unique(ids).tolist():
        token, choice = torch.where(ids == expert)
        activated = swiglu(_linear(inputs[token], weights.gate_up, expert), weights.model.swiglu)
        output.index_add_(0, token, _linear(activated, weights.down, expert) * topk_weights[token, choice, None])
    return list(torch.split(output, [len(batch.topk_ids) for batch in batches]))


def checked_error(output: Tensor, expected: Tensor, slack: float = 1) -> float:
    """The relative L2 error. Raises if it, or any one token's, is too large or not a number."""
    distances, lengths = (output - expected).square().sum(1), expected.square().sum(1)
    error = float((distances.sum() / lengths.sum()).sqrt())
    token_error = float((distances / lengths).max().sqrt())
    limit, token_limit = slack * MAX_ERROR, slack * MAX_TOKEN_ERROR
    if not (error <= limit and token_error <= token_limit):
        raise WrongOutputError(
            f"relative error {error:.2e} (limit {limit}), worst token {token_error:.2e} (limit {token_limit})"
        )
    return error
