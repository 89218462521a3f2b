"""What transformers' modules of stacked experts hold, and how they are called."""

import enum
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import ExpertActivation
from .gates import find_activation
from .structure import check_holds_only, check_own_forward

JOINED_STACKS = ("gate_up_proj", "down_proj")
UNGATED_STACKS = ("up_proj", "down_proj")
SEPARATE_STACKS = ("gate_proj", "up_proj", "down_proj")
STACK_NAMES = (JOINED_STACKS[0], *SEPARATE_STACKS)


class Call(enum.Enum):
    ROUTED = enum.auto()  # With each token's ids and weights.
    ALL_ROWS = enum.auto()  # Llama 4's block gives every expert every token, times its weight or 0.
    ALL_EXPERTS = enum.auto()  # Inkling's shared experts take a weight for each of them.


class Experts(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    has_bias: bool
    stacks: tuple[str, ...]
    is_transposed: bool  # Whether a stack is [experts, in, out].
    interleaves: bool  # Whether gate's and up's rows alternate in their stack.
    call: Call
    activation: ExpertActivation | None  # None if the module's own code must run between the products.

    @property
    def gated(self) -> bool:
        return self.stacks != UNGATED_STACKS

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of one expert's matrix in each stack, as [out, in]."""
        rows = self.intermediate * (2 if self.stacks == JOINED_STACKS else 1)
        return dict.fromkeys(self.stacks[:-1], (rows, self.hidden)) | {"down_proj": (self.hidden, self.intermediate)}

    def places(self) -> list[tuple[str, slice]]:
        """The stack and the rows of the gate if there is one, of up and of down."""
        if self.stacks != JOINED_STACKS:
            return [(stack, slice(None)) for stack in self.stacks]
        width = self.intermediate
        halves = (slice(0, None, 2), slice(1, None, 2)) if self.interleaves else (slice(width), slice(width, None))
        return [*(("gate_up_proj", rows) for rows in halves), ("down_proj", slice(None))]

    def oriented(self, stack: Tensor) -> Tensor:
        """A view of the module's stack as [experts, out, in], or of such a stack as the module holds it."""
        return stack.mT if self.is_transposed else stack

    def tensor_names(self) -> list[str]:
        return [*self.stacks, *(f"{stack}_bias" for stack in self.stacks if self.has_bias)]


def _is_stack(module: torch.nn.Module, name: str) -> bool:
    stack = getattr(module, name, None)
    return isinstance(stack, Tensor) and stack.dim() == 3


def is_experts(module: torch.nn.Module) -> bool:
    return _is_stack(module, "down_proj")


def holds_experts(module: torch.nn.Module, path: str) -> bool:
    """Also in the layouts that cannot be packed, such as DBRX's flat matrices and JetMoE's single stacks."""
    if is_experts(module):
        return True
    ranks = {parameter.dim() for parameter in module.parameters(recurse=False)}
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding | torch.nn.Conv1d):
        return False
    return bool(ranks & {2, 3}) and ("experts" in path.split(".") or "Experts" in type(module).__name__)


def outside_experts(model: torch.nn.Module, packed: tuple[type, ...], **options: Any) -> Iterator[tuple[str, Any]]:
    """`named_modules`, without what lies inside a module of experts or one of the `packed` types."""
    outer = None
    for path, module in model.named_modules(**options):
        if outer is None or not path.startswith(outer):
            outer = f"{path}." if is_experts(module) or isinstance(module, packed) else None
            yield path, module


def _call_of(module: Any) -> Call | None:
    arguments = list(inspect.signature(type(module).forward).parameters)[2:]
    if hasattr(module, "has_gate") or arguments == ["top_k_index", "top_k_weights"]:
        return Call.ROUTED
    if type(module).__name__ == "Llama4TextExperts":
        return Call.ALL_ROWS
    return Call.ALL_EXPERTS if arguments == ["gammas"] else None


def describe_experts(module: Any, path: str) -> Experts:
    """Raises NotImplementedError, with the cause, for experts that no packed layer can replace."""
    subject = f"{path} is a {type(module).__name__}"
    layouts = [
        names
        for names in (JOINED_STACKS, SEPARATE_STACKS, UNGATED_STACKS)
        if all(_is_stack(module, name) for name in names)
    ]
    if not layouts or (call := _call_of(module)) is None:
        raise NotImplementedError(f"{subject}, which does not have transformers' common layout and call for experts")
    is_transposed = getattr(module, "is_transposed", call is Call.ALL_ROWS)
    matrices = {name: getattr(module, name).mT if is_transposed else getattr(module, name) for name in layouts[0]}
    count, hidden, width = matrices["down_proj"].shape
    has_bias, interleaves = getattr(module, "has_bias", False), not getattr(module, "is_concatenated", True)
    layer = Experts(count, hidden, width, has_bias, layouts[0], is_transposed, interleaves, call, None)
    if any(matrices[name].shape != (count, *shape) for name, shape in layer.shapes().items()):
        shapes = " and ".join(str(list(stack.shape)) for stack in matrices.values())
        raise NotImplementedError(f"{subject}, whose stacks of {shapes} do not pair")

    check_own_forward(module, path)
    activation = find_activation(module, layer.gated, layer.interleaves, width)
    if call is Call.ROUTED and (activation is None or getattr(module, "has_post_expert_norm", False)):
        return layer
    check_holds_only(module, path, layer.tensor_names(), ["act_fn"])
    if activation is None:
        raise NotImplementedError(f"{subject}, which has neither a known activation nor transformers' common call")
    return layer._replace(activation=activation._replace(weights_on_input=call is Call.ALL_ROWS))
