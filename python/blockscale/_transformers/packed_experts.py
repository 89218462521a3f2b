"""The modules that take the place of transformers' experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from .._formats import Expert
from .._modules import MoE
from .._surgery import change_class
from .experts import Call, Experts
from .gates import with_config_constants
from .grouped_experts import GroupedExperts, every_expert
from .names import PART_NAMES, parent_of
from .structure import bare_copy, replace_module


class Replaced(NamedTuple):
    """The module whose place packed experts took, without its tensors. Adapters are laid out by its stacks."""

    module: Any
    layer: Experts


class AllExperts(MoE):
    """Every token takes every expert, each with a weight."""

    def forward(self, input: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input, *every_expert(input, gammas, self.experts))


class PackedLlama4Moe(Llama4TextMoe):
    """Llama 4's block, giving each expert only the tokens that chose it."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(rows)
        ids = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(rows) + self.experts(rows, ids, scores.gather(1, ids)), logits


def pack_experts(
    original: Any, layer: Experts, experts: Sequence[Expert], part_names: Any = PART_NAMES[0], **options: Any
) -> MoE | GroupedExperts:
    packed: MoE | GroupedExperts
    if layer.activation is None:
        packed = GroupedExperts(original, layer, experts, part_names, **options)
    else:
        kind = AllExperts if layer.call is Call.ALL_EXPERTS else MoE
        packed = kind.from_weights(experts, part_names=part_names, **layer.activation.options(), **options)
    emptied = bare_copy(original)
    vars(emptied).update(with_config_constants(emptied))
    emptied._parameters.update(dict.fromkeys(emptied._parameters))  # Their order decides the names of adapters.
    emptied._buffers.clear()
    for mark in ("_rounds_weights", "_merged_from"):
        vars(emptied).pop(mark, None)
    vars(packed)["_replaced"] = Replaced(emptied, layer)
    return packed


def replace_experts(model: Any, path: str, layer: Experts, new: torch.nn.Module) -> None:
    block = model.get_submodule(parent_of(path))
    replace_module(model, path, new)
    if layer.call is Call.ALL_ROWS:
        change_class(block, PackedLlama4Moe)
