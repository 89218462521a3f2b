"""What transformers' modules of stacked experts hold and compute."""

from typing import Any, NamedTuple

import torch
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate

from .._activations import FUNCTION_OF_CONFIG_NAME, ExpertActivation, Swiglu
from .structure import check_holds_only

STACK_NAMES = ("gate_up_proj", "down_proj")


class Experts(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    has_bias: bool
    activation: ExpertActivation
    gate_rows: slice  # The gate's rows in a matrix of `gate_up_proj` that is [out, in].
    up_rows: slice


def is_experts(module: torch.nn.Module) -> bool:
    stack = getattr(module, "down_proj", None)
    return isinstance(stack, torch.Tensor) and stack.dim() == 3


def holds_experts(module: torch.nn.Module, path: str) -> bool:
    """Also in the layouts that cannot be packed, such as DBRX's flat matrices and JetMoE's single stacks."""
    if is_experts(module):
        return True
    ranks = {parameter.dim() for parameter in module.parameters(recurse=False)}
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding | torch.nn.Conv1d):
        return False
    return bool(ranks & {2, 3}) and ("experts" in path.split(".") or "Experts" in type(module).__name__)


def is_gpt_oss(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "GptOssExperts"


def _activation_of(module: Any) -> ExpertActivation | None:
    if is_gpt_oss(module):  # Some versions of transformers have constants where the config has values.
        alpha = getattr(module.config, "swiglu_alpha", None) or module.alpha
        limit = getattr(module.config, "swiglu_limit", None) or module.limit
        return ExpertActivation(swiglu=Swiglu(alpha, limit, 1.0))
    if type(module)._apply_gate is not _default_apply_gate:
        return None
    functions = {type(ACT2FN[name]): function for name, function in FUNCTION_OF_CONFIG_NAME.items() if name in ACT2FN}
    own = getattr(module, "act_fn", None)
    function = "silu" if own is torch.nn.functional.silu else functions.get(type(own))
    return None if function is None else ExpertActivation(function)


def describe_experts(module: Any, path: str) -> Experts:
    """Raises NotImplementedError, with the cause, for experts that a `MoE` cannot replace."""
    subject = f"{path} is a {type(module).__name__}"
    if not is_experts(module) or not hasattr(module, "has_gate"):
        raise NotImplementedError(f"{subject}, which does not have transformers' common layout and call for experts")
    if not module.has_gate:
        raise NotImplementedError(f"{subject}, whose experts have no gate, which is not supported")
    biases = [f"{name}_bias" for name in STACK_NAMES if module.has_bias]
    check_holds_only(module, path, [*STACK_NAMES, *biases], ["act_fn"])
    activation = _activation_of(module)
    if activation is None:
        raise NotImplementedError(f"{subject}, whose activation is not supported")
    gate_up, down = (
        getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in STACK_NAMES
    )
    count, hidden, width = down.shape
    if gate_up.shape != (count, 2 * width, hidden):
        raise NotImplementedError(
            f"{subject}, whose stacks of {list(gate_up.shape)} and {list(down.shape)} do not pair"
        )
    halves = (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    return Experts(count, hidden, width, module.has_bias, activation, *halves)
