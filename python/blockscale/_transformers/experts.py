"""What transformers' modules of stacked experts hold and compute."""

from typing import Any, NamedTuple

import torch
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate

from .._activations import FUNCTION_OF_CONFIG_NAME, ExpertActivation, Swiglu

# Gate, up and down, where each expert has tensors of its own.
PART_NAMES = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


class Experts(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    has_bias: bool
    activation: ExpertActivation
    gate_rows: slice  # Of a matrix of `gate_up_proj` that is [out, in].
    up_rows: slice


def is_experts(module: torch.nn.Module) -> bool:
    stack = getattr(module, "down_proj", None)
    return isinstance(stack, torch.Tensor) and stack.dim() == 3


def _activation_of(module: Any) -> ExpertActivation | None:
    if type(module).__name__ == "GptOssExperts":
        limit = getattr(module.config, "swiglu_limit", None) or module.limit
        return ExpertActivation(swiglu=Swiglu(module.alpha, limit, 1.0))
    if getattr(type(module), "_apply_gate", None) is not _default_apply_gate or not module.has_gate:
        return None
    functions = {type(ACT2FN[name]): function for name, function in FUNCTION_OF_CONFIG_NAME.items() if name in ACT2FN}
    function = functions.get(type(module.act_fn))
    return None if function is None else ExpertActivation(function)


def describe_experts(module: Any, name: str) -> Experts:
    activation = _activation_of(module)
    if activation is None:
        raise NotImplementedError(f"{name} is a {type(module).__name__}, whose activation is not supported")
    count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    halves = (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    return Experts(count, hidden, width, module.has_bias, activation, *halves)
