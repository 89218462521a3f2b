"""The modules that take the place of transformers' experts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from .._formats import Expert, Part
from .._modules import GroupedLinear, MoE, with_device
from .._packed_module import SpelledState, refuse_adapter
from .experts import Call, Experts
from .gates import own_activation, with_config_constants
from .names import PART_NAMES, parent_of
from .structure import replace_module


class AllExperts(MoE):
    """Every token takes every expert, each with a weight."""

    def forward(self, input: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        shape = (*input.shape[:-1], self.experts)
        ids = torch.arange(self.experts, dtype=torch.int32, device=input.device).expand(shape)
        return super().forward(input, ids, gammas.reshape(shape))


class PackedLlama4Moe(Llama4TextMoe):
    """Llama 4's block, giving each expert only the tokens that chose it."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(rows)
        ids = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(rows) + self.experts(rows, ids, scores.gather(1, ids)), logits


def _name_by_expert(module: "GroupedExperts", state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for at in range(len(module.products)):
        inner = f"{prefix}products.{at}."
        for key in [key for key in state if key.startswith(inner)]:
            state[prefix + key.removeprefix(inner)] = state.pop(key)


class GroupedExperts(SpelledState):
    """Grouped GEMMs, with the code of the module that it replaces between and after them.

    It has that module's other attributes, parameters and children, and its state dict names the matrices as `MoE` does.
    """

    def __init__(
        self, original: Any, layer: Experts, experts: Sequence[Expert], part_names: Sequence[str], **options: Any
    ) -> None:
        super().__init__()
        vars(self).update(
            {name: value for name, value in with_config_constants(original).items() if name not in vars(self)}
        )
        for name in ("forward", "_old_forward", "_hf_hook"):
            vars(self).pop(name, None)
        stacks = layer.tensor_names()
        self._parameters.update({name: value for name, value in original._parameters.items() if name not in stacks})
        self._buffers.update(original._buffers)
        self._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        self._modules.update(original._modules)
        self._kind, self._interleaves, self.gated = type(original), layer.interleaves, layer.gated

        self._part_names = part_names[-2 - layer.gated :]
        self.products: Any = torch.nn.ModuleList()
        for name, parts in zip(
            self._part_names, zip(*(expert.parts() for expert in experts), strict=True), strict=True
        ):
            first = parts[0].weight
            rows, cols = first.shape
            product = GroupedLinear(
                len(parts), cols, rows, layer.has_bias, format=first.format, **with_device(first, options)
            )
            product._prefixes = tuple(f"{id}.{name}." for id in range(len(parts)))
            product._set_parts(parts)
            self.products.append(product)
        self._register_state_dict_hook(_name_by_expert)

    @property
    def format(self) -> str:
        return str(self.products[0].format)

    @property
    def dialect(self) -> str:
        return str(self.products[0].dialect)

    def _keys(self, dialect: str) -> list[str]:
        return [key for product in self.products for key in product._keys(dialect)]

    def _spell(self, parts: Sequence[Part]) -> dict[str, Tensor]:
        states = [product._spell(parts[at :: len(self.products)]) for at, product in enumerate(self.products)]
        return {key: tensor for state in states for key, tensor in state.items()}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        own = [key for key in state_dict if key.startswith(prefix)]
        refuse_adapter((key.removeprefix(prefix) for key in own), self._modules, prefix)
        for key in own:
            id, _, rest = key.removeprefix(prefix).partition(".")
            if id.isdigit() and (name := rest.partition(".")[0]) in self._part_names:
                state_dict[f"{prefix}products.{self._part_names.index(name)}.{id}.{rest}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        count, top_k = self.products[0].groups, topk_ids.shape[-1]
        ids = topk_ids.flatten().long()
        ids, order = ids.where((ids >= 0) & (ids < count), count).sort(stable=True)
        sizes = ids.new_zeros(count + 1).scatter_add_(0, ids, torch.ones_like(ids))[:count]
        rows = input.reshape(-1, input.shape[-1])[order // top_k]
        *inward, down = self.products
        hidden = own_activation(self, self._kind, [product(rows, sizes) for product in inward], self._interleaves)
        rows = down(hidden.to(down.dtype), sizes)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._kind._apply_post_expert_norm(self, rows, ids.clamp(max=count - 1))
        terms = rows.float() * topk_weights.flatten()[order].where(ids < count, 0)[:, None]
        by_token = torch.empty_like(terms).index_copy(0, order, terms).view(-1, top_k, terms.shape[-1])
        return by_token.sum(1).to(down.dtype).view(input.shape)


def pack_experts(
    original: Any, layer: Experts, experts: Sequence[Expert], part_names: Any = PART_NAMES[0], **options: Any
) -> MoE | GroupedExperts:
    if layer.activation is None:
        return GroupedExperts(original, layer, experts, part_names, **options)
    kind = AllExperts if layer.call is Call.ALL_EXPERTS else MoE
    return kind.from_weights(experts, part_names=part_names, **layer.activation.options(), **options)


def keep_beside(module: MoE | GroupedExperts, carried: Mapping[str, Tensor], float_scales: Mapping[str, Any]) -> None:
    """Gives the module what the checkpoint had beside each matrix, so that its state dict has that too."""
    if isinstance(module, MoE):
        module._carried, module._float_scales = dict(carried), float_scales
        return
    for product in module.products:
        product._carried = {key: tensor for key, tensor in carried.items() if key.startswith(product._prefixes)}
        product._float_scales = float_scales


def replace_experts(model: Any, path: str, layer: Experts, new: torch.nn.Module) -> None:
    block = model.get_submodule(parent_of(path))
    replace_module(model, path, new)
    if layer.call is Call.ALL_ROWS:
        block.__class__ = PackedLlama4Moe
        if hasattr(block, "_old_forward"):  # accelerate's hook has bound the old class's.
            block._old_forward = PackedLlama4Moe.forward.__get__(block)
