"""Translates between a checkpoint's tensor names and a model's keys, by transformers' conversion mapping."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from .._library import TABLES

# The names of gate, up and down, where each expert has tensors of its own.
PART_NAMES = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
ONE_EXPERT = re.compile(
    rf"(.*)\.(\d+)\.(gate_up_proj|{'|'.join(name for names in PART_NAMES for name in names)})\.weight"
)
# What each family's files call the stack of down matrices, after the layer's name. The longest comes first.
_DOWN_STACKS = sorted(
    {name for family in TABLES["families"] for name in family["down_stacks"]}, key=lambda name: -len(name)
)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def _owner_of(stack: str) -> str:
    return "shared_experts" if stack.startswith("shared_") else "experts"


def _layer_of(key: str) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", key)) else ""


def _sorted_steps(steps: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if isinstance(step, WeightConverter)]


class Names:
    """A renaming changes only a name. A converter also splits, joins or reorders values, which packed ones forbid."""

    def __init__(self, model: Any, keys: Iterable[str]) -> None:
        """`keys` are those that the model's state dict has while nothing is packed."""
        self._model, self._keys = model, dict.fromkeys(keys, True)
        self._paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
        self._renamings, self._converters = _sorted_steps(get_model_conversion_mapping(model))
        used = getattr(model, "_weight_conversions", None)
        if used is None:  # The model was not loaded from files. transformers then saves it by these.
            used = get_model_conversion_mapping(model, add_legacy=False)
            used = [step for step in used if not isinstance(step, PrefixChange)]
        steps = [copy.deepcopy(step).reverse_transform() for step in reversed(used)]
        self._back_renamings, self._back_converters = _sorted_steps(steps)

    @staticmethod
    def conversions_used_by(model: Any, names: Iterable[str]) -> list[Any]:
        """What transformers records when it loads tensors of these names, and reverses when it saves."""
        steps = copy.deepcopy(get_model_conversion_mapping(model))
        for name in names:
            rename_source_key(name, *_sorted_steps(steps))
        return [step for step in steps if step.was_used()]

    def key_of(self, name: str) -> tuple[str | None, Any]:
        """The key that transformers loads a tensor into, if any, and the converter that it passes through, if any."""
        base = self._model.base_model_prefix
        key, pattern = rename_source_key(name, self._renamings, self._converters, base, self._keys)
        if key not in self._keys:
            return (name if name in self._keys else None), None
        return key, next((step for step in self._converters if pattern in step.source_patterns), None)

    def pattern_of(self, name: str) -> str | None:
        """The pattern by which a converter takes that tensor."""
        return rename_source_key(name, self._renamings, self._converters)[1]

    def normal_form(self, name: str) -> str:
        """Two names that transformers takes for the same tensor have the same normal form."""
        return rename_source_key(name, self._renamings, [])[0].removeprefix(f"{self._model.base_model_prefix}.")

    def module_of(self, name: str) -> tuple[str | None, str]:
        """The path of the module that a tensor belongs to by renaming alone, and its own name there."""
        base = f"{self._model.base_model_prefix}."
        for key in (rename_source_key(name, self._renamings, [])[0], name):
            path, _, own = key.rpartition(".")
            for found in (path, base + path, path.removeprefix(base)):
                if found in self._paths:
                    return found, own
        return None, name.rpartition(".")[2]

    def module_at(self, prefix: str) -> str | None:
        """The path of the module whose tensors' names start with `prefix` and a dot."""
        path, own = self.module_of(f"{prefix}.weight")
        return path if own == "weight" else None

    def experts_at(self, prefix: str) -> str | None:
        """The same for experts that are numbered after `prefix`, where a family's files may have only stacks."""
        layer, _, own = prefix.rpartition(".")
        keys = (self.key_of(f"{layer}.{stack}")[0] for stack in _DOWN_STACKS if _owner_of(stack) == own)
        return self.module_at(prefix) or next(
            (parent_of(key) for key in keys if key and key.endswith(".down_proj")), None
        )

    def prefixes_of_experts(self, path: str) -> Iterator[str]:
        """Where the files might number that module's experts. The place of its stacks comes first."""
        stack = self.renamed_back(f"{path}.down_proj")
        yield from (stack.removesuffix(own) + _owner_of(own) for own in _DOWN_STACKS if stack.endswith(f".{own}"))
        if match := ONE_EXPERT.fullmatch(self.renamed_back(f"{path}.0.down_proj.weight")):
            yield match[1]

    def renamed_back(self, key: str) -> str:
        """The reverse of a renaming can match more than was meant, so a caller checks that the result leads back."""
        return str(rename_source_key(key, self._back_renamings, [])[0])

    def name_of(self, key: str) -> str:
        """A name under which the tensor loads as it is."""
        name = self.renamed_back(key)
        return name if self.key_of(name) == (key, None) else key

    def conversion_of(self, key: str) -> tuple[str, int] | None:
        """Tensors with the same result are converted together when they are saved."""
        for number, step in enumerate(self._back_converters):
            if step.rename_source_key(key)[1] is not None:
                return _layer_of(key), number
        return None

    def converted_back(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(revert_weight_conversion(self._model, dict(tensors)))
