"""The tensors of a checkpoint that the model has no place for, such as KV-cache scales or a draft head."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._dialects import CARRIED

MAX_KEPT_BYTES = 64 << 20


def _bytes_of(lazy: Any) -> float:
    """Infinite for elements under a byte, which safetensors cannot slice."""
    bits = int(match[0]) if (match := re.search(r"\d+", lazy.get_dtype())) else 8
    return math.prod(map(int, lazy.get_shape())) * bits // 8 if bits >= 8 else math.inf


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def sort_leftovers(
    model: Any, tensors: Mapping[str, Any], places: dict[str, Any], respelled: Collection[str]
) -> tuple[dict[str, Tensor], list[str]]:
    """Copies of those to keep, named as in a state dict, and the names of the rest.

    `tensors` are those that no packed module took, and `places` the state dict that they were loaded into. What is left
    of the `respelled` weights is in a dialect that the saved config will not name.
    """
    steps = getattr(model, "_weight_conversions", None) or []
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]

    def has_place(key: str) -> bool:
        return (
            key in places or rename_source_key(key, renamings, converters, model.base_model_prefix, places)[0] in places
        )

    left = [key for key, lazy in tensors.items() if not isinstance(lazy, Tensor) and not has_place(key)]
    # A module's tensors go together, since scales without their weight are damage.
    lost = set(map(_module_of, respelled))
    if sum(_bytes_of(tensors[key]) for key in left) > MAX_KEPT_BYTES:
        lost.update(_module_of(key) for key in left if not key.endswith(CARRIED))
    kept = {
        rename_source_key(key, renamings, [])[0]: tensors[key][...].clone()
        for key in left
        if _module_of(key) not in lost
    }
    return kept, [key for key in left if _module_of(key) in lost]
