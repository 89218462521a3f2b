"""PEFT's layers around packed ones. They keep its classes' names, by which it tells them apart."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from ..._modules import MoE
from ..._packed_module import refuse_adapter
from ..._surgery import change_class
from ..grouped_experts import LowRank, UnfusedAllExperts, UnfusedMoE
from ..packed_experts import AllExperts
from ..structure import replace_module
from .plain_forms import EXPERTS, LINEARS, layer_of, stack_shapes, valueless

UNMERGEABLE = (
    "an adapter cannot be merged into packed weights, whose rounding would lose most of it; merge_and_unload() merges "
    "it into unquantized ones"
)


class _Unmergeable:
    def merge(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(UNMERGEABLE)


class Linear(_Unmergeable, lora.Linear):
    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, torch.dtype | None]:
        return base_layer.device, getattr(base_layer, "dtype", None)


class ParamWrapper(_Unmergeable, lora.ParamWrapper):
    """PEFT's own adds the adapter to the stack at every call. This one hands its factors to the experts."""

    def get_param(self) -> Tensor:
        experts = self.get_base_layer()
        return valueless(experts, *stack_shapes(layer_of(experts))[self.parameter_name])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        refuse_adapter(state_dict, self._modules, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _low_rank(self, adapter: str) -> LowRank:
        layer = layer_of(self.get_base_layer())
        left, right, scale = self.get_delta_factors(adapter)
        targets = {at: rows for at, (stack, rows) in enumerate(layer.places()) if stack == self.parameter_name}
        return (
            LowRank(left.mT, right.mT, scale, targets) if layer.is_transposed else LowRank(right, left, scale, targets)
        )

    def forward(self, x: Tensor, *arguments: Any, updates: Sequence[LowRank] = (), **named: Any) -> Tensor:
        if named.pop("adapter_names", None) is not None:
            raise ValueError("adapter_names was given, but experts take the same adapters for a whole batch")
        unfuse(self)  # Attaching has done so, unless it was interrupted.
        own = [
            self._low_rank(name) for name in self.active_adapters if name in self.lora_A and not self.disable_adapters
        ]
        return self.base_layer(x, *arguments, updates=[*updates, *own], **named)  # type: ignore[no-any-return]


_OURS = {lora.Linear: Linear, lora.ParamWrapper: ParamWrapper}


class Chain(NamedTuple):
    """PEFT nests one wrapper for each adapted stack of a module."""

    path: str
    wrappers: list[Any]  # The outermost is first.

    @property
    def base(self) -> Any:
        return self.wrappers[-1].base_layer


def chains_in(module: torch.nn.Module, path: str = "") -> Iterator[Chain]:
    wrappers: list[Any] = []
    while isinstance(module, BaseTunerLayer) and "base_layer" in module._modules:
        wrappers.append(module)
        module = wrappers[-1].base_layer
    if wrappers:
        yield Chain(path, wrappers)
        return
    for name, child in module.named_children():
        yield from chains_in(child, f"{path}.{name}" if path else name)


def packed_chains_in(model: torch.nn.Module) -> list[Chain]:
    return [chain for chain in chains_in(model) if isinstance(chain.base, LINEARS + EXPERTS)]


def why_unsupported(wrapper: Any, stacks: Sequence[str]) -> str | None:
    """`stacks` are the names of the layer's matrices if it is experts, and else empty."""
    wanted = lora.ParamWrapper if stacks else lora.Linear
    if type(wrapper) not in (wanted, _OURS[wanted]):
        kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        return f"takes only LoRA, by {'target_parameters' if stacks else 'target_modules'}, and not a {kind}"
    if wrapper.merged:
        return "has an adapter merged into it; call unmerge_adapter() or merge_and_unload() first"
    for variant in wrapper.lora_variant.values():
        return f"takes only plain LoRA, and not its {type(variant).__name__}"
    if stacks and wrapper.parameter_name not in stacks:
        return f"takes adapters only on {' and '.join(stacks)}, and not on {wrapper.parameter_name}"
    if stacks and not hasattr(wrapper, "get_delta_factors"):
        return "takes adapters only from PEFT 0.22 or later"
    return None


def adapt(chain: Chain) -> None:
    """Makes the wrappers run the packed layer that they hold."""
    for wrapper in chain.wrappers:
        change_class(wrapper, ParamWrapper if isinstance(chain.base, EXPERTS) else Linear)


def unfuse(wrapper: Any) -> None:
    if isinstance(fused := wrapper.base_layer, MoE):
        unfused = (UnfusedAllExperts if isinstance(fused, AllExperts) else UnfusedMoE)(fused)
        vars(unfused)["_replaced"] = fused._replaced
        replace_module(wrapper, "base_layer", unfused)


def hand_back(chain: Chain) -> None:
    """Gives the wrappers PEFT's own classes, for the plain module that is to take the packed one's place."""
    for wrapper in chain.wrappers:
        change_class(wrapper, lora.ParamWrapper if isinstance(wrapper, lora.ParamWrapper) else lora.Linear)
