"""Where each of a model's modules goes in a checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._modules import MoE
from .._packed_module import PackedModule
from .experts import JOINED_STACKS, SEPARATE_STACKS, UNGATED_STACKS
from .fp8 import Fp8Experts, Fp8Linear
from .grouped_experts import GroupedExperts
from .names import PART_NAMES, Names, parent_of
from .packed_experts import AllExperts
from .source import Source

QUANTIZED_TYPES = (PackedModule, GroupedExperts, Fp8Linear, Fp8Experts)
QUANTIZED_EXPERTS = (MoE, GroupedExperts, Fp8Experts)


def _replaced_tensors(module: Any) -> tuple[str, ...]:
    """The names of the weights that the module had before it was quantized."""
    if not isinstance(module, QUANTIZED_EXPERTS):
        return ("weight",)
    if isinstance(module, AllExperts):
        return SEPARATE_STACKS
    return JOINED_STACKS if module.gated else UNGATED_STACKS


def quantized_modules(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, QUANTIZED_TYPES):
        yield path, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from quantized_modules(child, f"{path}.{name}" if path else name)


def plain_state(module: torch.nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The state dict without the quantized modules, whose entries would be unpacked copies."""
    if next(quantized_modules(module), None) is None:
        return dict(module.state_dict(prefix=prefix))
    state: dict[str, Tensor] = {}
    if isinstance(module, GroupedExperts) or not isinstance(module, QUANTIZED_TYPES):
        module._save_to_state_dict(state, prefix, False)
        for name, child in module._modules.items():
            if child is not None:
                state |= plain_state(child, f"{prefix}{name}.")
    return state


class Place(NamedTuple):
    prefix: str  # The names of the module's tensors start with this and a dot.
    is_converted: bool  # Whether transformers expects the unquantized module in another layout than a packed one has.
    part_names: tuple[str, str, str] = PART_NAMES[0]


class Layout:
    def __init__(self, model: Any, source: Source | None) -> None:
        self.model, self.source = model, source
        self.quantized, self.state = dict(quantized_modules(model)), plain_state(model)
        keys = list(self.state)
        for path, module in self.quantized.items():
            keys += [f"{path}.{own}" for own in _replaced_tensors(module)]
        self.names = Names(model, keys)

    def module_of(self, key: str) -> Any:
        return self.model.get_submodule(parent_of(key))

    def name_of(self, key: str) -> str:
        """For a tensor that is saved as the model holds it."""
        return (self.source and self.source.names.get(key)) or self.names.name_of(key)

    def conversion_of(self, key: str) -> tuple[str, int] | None:
        return None if self.source and key in self.source.names else self.names.conversion_of(key)

    def converted_back(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        known = self.source.converted if self.source else {}
        converted = self.names.converted_back(tensors)
        return {known.get(self.names.normal_form(name), name): tensor for name, tensor in converted.items()}

    def place_of_linear(self, path: str) -> Place:
        """Packed rows are never joined, split or reordered for a file, so such a layer keeps the model's own name."""
        if self.source and path in self.source.prefixes:
            return Place(self.source.prefixes[path], False)
        name = self.name_of(f"{path}.weight")
        if not name.endswith(".weight"):
            return Place(path, True)
        scales_follow = self.names.module_of(f"{name}_scale") == (path, "weight_scale")
        return Place(parent_of(name), self.conversion_of(f"{path}.weight") is not None or not scales_follow)

    def place_of_experts(self, path: str) -> Place:
        prefix = self.source.prefixes.get(path) if self.source else None
        if prefix is None:
            prefix = next(
                (one for one in self.names.prefixes_of_experts(path) if self.names.experts_at(one) == path), path
            )
        for parts in PART_NAMES:
            if self.names.key_of(f"{prefix}.0.{parts[2]}.weight")[0] == f"{path}.down_proj":
                return Place(prefix, False, parts)
        return Place(prefix, True)

    def is_stacked_as_in_memory(self, path: str) -> bool:
        """Whether the files would hold those experts, unquantized, in stacks of the same names."""
        key = f"{path}.down_proj"
        return self.names.conversion_of(key) is None and self.names.renamed_back(key).endswith("experts.down_proj")

    def place_of_quantized(self, path: str) -> Place:
        is_moe = isinstance(self.quantized[path], QUANTIZED_EXPERTS)
        return self.place_of_experts(path) if is_moe else self.place_of_linear(path)

    def plain_groups(self, state: dict[str, Tensor]) -> tuple[list[str], list[list[str]]]:
        """The keys that are saved as they are, and those that are converted together.

        A conversion that would include a packed layer is left out whole.
        """
        linears = [path for path, module in self.quantized.items() if not isinstance(module, QUANTIZED_EXPERTS)]
        left_out = {self.conversion_of(f"{path}.weight") for path in linears if self.place_of_linear(path).is_converted}
        left_out |= {
            self.conversion_of(f"{path}.{own}")
            for path in self.quantized.keys() - linears
            for own in _replaced_tensors(self.quantized[path])
        }
        single: list[str] = []
        layers: dict[str, list[str]] = {}
        for key in state:
            conversion = self.conversion_of(key)
            if conversion is None or conversion in left_out:
                single.append(key)
            else:
                layers.setdefault(conversion[0], []).append(key)
        return single, list(layers.values())
