"""The tensors that a save writes, produced one module at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .layout import Layout
from .names import parent_of
from .source import Original
from .tensor_files import StoredTensor, kind_of


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    flat = [tensor.detach().cpu().flatten().contiguous().view(torch.uint8) for tensor in (first, second)]
    return torch.equal(*flat)


class Contents:
    def __init__(self, layout: Layout, given: Mapping[str, Tensor] | None, added: Mapping[str, Tensor]) -> None:
        """A `given` state dict takes the place of the model's. Tensors may be `added` to either."""
        self._layout, self._source = layout, layout.source
        self._given: dict[str, dict[str, Tensor]] | None = None
        state = dict(layout.state)
        if given is not None:
            self._given, state = {path: {} for path in layout.quantized}, {}
            for key, tensor in given.items():
                path = "" if key in layout.state else parent_of(key)
                while path and path not in self._given:
                    path = parent_of(path)
                (self._given[path] if path else state)[key.removeprefix(f"{path}.")] = tensor
        # A tied weight is saved once, unless the checkpoint had it under each name.
        needed = set(remove_tied_weights_from_state_dict(dict(state), layout.model))
        needed -= set(layout.model._keys_to_ignore_on_save or ())
        known = self._source.names if self._source else {}
        self._plain = dict(added) | {key: tensor for key, tensor in state.items() if key in needed or key in known}

    def _value(self, key: str) -> Tensor:
        tensor = self._plain[key]
        if hasattr(tensor, "full_tensor"):
            raise NotImplementedError(
                f"{key} is sharded across ranks; gather the state dict, and pass it as state_dict"
            )
        if not tensor.is_meta:
            return tensor
        if not hasattr(self._layout.model, "hf_device_map"):
            raise ValueError(f"{key} is on the meta device, so it has no values to save")
        return load_offloaded_parameter(self._layout.model, key)

    def _plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        single, groups = self._layout.plain_groups(self._plain)
        for key in single:
            yield self._layout.name_of(key), self._value(key)
        for keys in groups:
            yield from self._layout.converted_back({key: self._value(key) for key in keys}).items()

    def _state_of(self, path: str) -> dict[str, Tensor]:
        state: dict[str, Tensor] = (
            self._layout.quantized[path].state_dict() if self._given is None else self._given[path]
        )
        if not state and self._given is None:
            raise ValueError(f"{path} has no weights to save")
        return {key: tensor for key, tensor in state.items() if f"{path}.{key}" not in self._layout.state}

    def _is_unchanged(self, path: str, original: Original) -> bool:
        module, state = self._layout.quantized[path], self._state_of(path)
        wanted = module._spell(original.checked_parts())
        return all(key in state and _same_bytes(state[key], tensor) for key, tensor in wanted.items())

    def has_original_values(self) -> bool:
        """Whether every quantized weight that the model holds in another form is still the checkpoint's."""
        if self._source is None:
            return True
        unseen = dict(self._source.decoded)
        for name, tensor in self._plain_tensors() if unseen else ():
            if name in unseen and not torch.equal(unseen.pop(name).decode().to(tensor.dtype), tensor.cpu()):
                return False
        return not unseen and all(self._is_unchanged(*item) for item in self._source.respelled.items())

    def _as_stored(self, name: str, tensor: Tensor) -> Tensor | StoredTensor:
        """The checkpoint's own tensor, if loading changed only its type."""
        if self._source is None or name not in self._source.cast or self._source.dtype != self._layout.model.dtype:
            return tensor
        stored = self._source.cast[name]
        return stored if torch.equal(stored.load().to(tensor.dtype), tensor.cpu()) else tensor

    def _as_labelled(self, name: str, tensor: Tensor) -> Tensor | StoredTensor:
        """Producers give the same bytes different one-byte types, and a global scale different shapes."""
        ours, theirs = kind_of(name, tensor), self._source.kinds.get(name) if self._source else None
        is_same = theirs and theirs.bytes == ours.bytes and (theirs.dtype == ours.dtype or tensor.itemsize == 1)
        return StoredTensor(theirs, tensor) if theirs and is_same else tensor

    def produce(self, as_loaded: bool) -> Iterator[tuple[str, Any]]:
        """With `as_loaded`, the quantized weights are spelled as the checkpoint spelled them."""
        source = self._source if as_loaded else None
        for name, tensor in self._plain_tensors():
            if source and name in source.decoded:
                yield from source.decoded[name].tensors.items()
            else:
                yield name, self._as_stored(name, tensor)
        for path in self._layout.quantized:
            if source and path in source.respelled:
                yield from source.respelled[path].tensors.items()
                continue
            prefix = self._layout.place_of_quantized(path).prefix
            for own, tensor in self._state_of(path).items():
                yield f"{prefix}.{own}", self._as_labelled(f"{prefix}.{own}", tensor) if source else tensor
        if self._source:
            yield from self._source.unused.items()
