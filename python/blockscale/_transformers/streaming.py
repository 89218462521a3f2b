"""Quantizes a model as it is read, so that only the layers at hand are ever in memory as plain floats."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from .._formats import FORMATS, Device
from .experts import STACK_NAMES, is_experts
from .layout import Layout
from .names import Names
from .placeholders import free_rooms, load_around_placeholders
from .quantizing import Request, choose_layers, quantize_model
from .structure import replace_module
from .tensor_files import lazy_tensors, read_headers, weight_files


class _Deferred:
    """The modules that are left empty while transformers loads the rest, and the tensors that will fill them."""

    def __init__(self, folder: Path, request: Request) -> None:
        self._folder, self._request = folder, request
        self.stored = read_headers(weight_files(folder))[0]
        self.tensors = lazy_tensors(weight_files(folder))
        self.sources: dict[str, dict[str, list[str]]] = {}  # By a module's path, and then by its parameter's name.
        self.devices: dict[str, torch.device] = {}

    def _sources_by_key(self, names: Names) -> dict[str, list[str]]:
        """One tensor that transformers splits among several keys counts for none, so they are loaded as usual."""
        found: dict[str, list[str]] = {}
        for name in sorted(self.stored, key=dot_natural_key):
            key, converter = names.key_of(name)
            if key is not None and (converter is None or len(converter.target_patterns) == 1):
                found.setdefault(key, []).append(name)
        return found

    def choose(self, model: Any) -> tuple[dict[str, int], list[str]]:
        layout = Layout(model, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # quantize_model makes the same choice, and warns then.
            groups = choose_layers(layout, self._request)[1]
        by_key, format, sizes = self._sources_by_key(layout.names), FORMATS[self._request.format], {}
        for path in (path for group in groups for path in group):
            module = model.get_submodule(path)
            own = dict(module.named_parameters(recurse=False))
            own = {name: value for name, value in own.items() if not is_experts(module) or name.startswith(STACK_NAMES)}
            if all(f"{path}.{name}" in by_key for name in own):
                self.sources[path] = {name: by_key[f"{path}.{name}"] for name in own}
                sizes[path] = format.bytes_for(sum(value.numel() for value in own.values()))
        for name in (name for own in self.sources.values() for names in own.values() for name in names):
            del self.tensors[name]
        return sizes, []

    def _read(self, model: Any, names: Names, key: str, sources: list[str]) -> Tensor:
        converter = names.key_of(sources[0])[1]
        if converter is None:
            return self.stored[sources[0]].load()
        converter = copy.deepcopy(converter)
        for name in sources:
            converter.add_tensor(key, name, names.pattern_of(name), self.stored[name].load)
        (value,) = converter.convert(key, model=model, config=model.config).values()
        tensor: Tensor = value[0] if isinstance(value, list) else value
        return tensor

    def fetch(self, model: Any, names: Names, path: str) -> None:
        module = model.get_submodule(path)
        for own, sources in self.sources.get(path, {}).items():
            value, empty = self._read(model, names, f"{path}.{own}", sources), getattr(module, own)
            if value.shape != empty.shape:
                found, needed = list(value.shape), list(empty.shape)
                raise ValueError(f"{self._folder}: {path}.{own} is {found}, but the model's config needs {needed}")
            setattr(module, own, torch.nn.Parameter(value.to(self.devices[path], empty.dtype), requires_grad=False))


def load_and_quantize(
    model_class: Any, folder: Path, request: Request, device: Device | None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Also returns transformers' report."""
    deferred = _Deferred(folder, request)
    model, report = load_around_placeholders(model_class, folder, deferred.tensors, deferred.choose, **options)
    deferred.tensors.clear()
    free_rooms(model, deferred.sources, device)
    for path in deferred.sources:
        placeholder = model.get_submodule(path)
        deferred.devices[path] = placeholder.room.device
        replace_module(model, path, placeholder.original())
    model._weight_conversions = Names.conversions_used_by(model, deferred.stored)
    names = Names(model, model.state_dict())
    source = None if report["missing_keys"] else folder  # With a new head it is a new model.
    quantize_model(model, request, source, lambda path: deferred.fetch(model, names, path))
    return model, report
