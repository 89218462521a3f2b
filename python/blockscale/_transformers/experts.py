"""What transformers' modules of stacked experts hold and compute."""

from typing import Any, NamedTuple

import torch
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from .._modules import Swiglu

# Gate, up and down, where each expert has tensors of its own.
PART_NAMES = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


class Experts(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    has_bias: bool
    swiglu: Swiglu
    gate_rows: slice  # Of a matrix of `gate_up_proj` that is [out, in].
    up_rows: slice


def is_experts(module: torch.nn.Module) -> bool:
    stack = getattr(module, "down_proj", None)
    return isinstance(stack, torch.Tensor) and stack.dim() == 3


def _swiglu_of(module: Any) -> Swiglu | None:
    if type(module).__name__ == "GptOssExperts":
        return Swiglu(module.alpha, getattr(module.config, "swiglu_limit", None) or module.limit, 1.0)
    is_plain = getattr(type(module), "_apply_gate", None) is _default_apply_gate and module.has_gate
    return Swiglu() if is_plain and isinstance(module.act_fn, torch.nn.SiLU | SiLUActivation) else None


def describe_experts(module: Any, name: str) -> Experts:
    swiglu = _swiglu_of(module)
    if swiglu is None:
        raise NotImplementedError(f"{name} is a {type(module).__name__}, whose activation is not a supported SwiGLU")
    count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    halves = (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    return Experts(count, hidden, width, module.has_bias, swiglu, *halves)
