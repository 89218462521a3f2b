"""Describes a model to the library, which chooses its layers and writes its config by the command's own rules."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._library import quantization_config, quantization_plan
from .experts import holds_experts, is_experts, outside_experts
from .fp8 import Fp8Experts, Fp8Linear
from .layout import QUANTIZED_EXPERTS, Layout
from .names import ONE_EXPERT, parent_of
from .source import Source

Entry = dict[str, Any]


class Scheme(NamedTuple):
    format: str
    dialect: str


def scheme_of(module: Any) -> Scheme:
    if isinstance(module, Fp8Linear | Fp8Experts):
        return Scheme("fp8", "modelopt")
    return Scheme(module.format, (module.dialect or "modelopt").replace("modelopt-gpt-oss", "modelopt"))


def _has_tiles(module: Any) -> bool:
    """Whether it is FP8 with more than one scale for a matrix."""
    if isinstance(module, Fp8Linear):
        return module._tensor(module._scale_name).numel() > 1
    return any(math.prod(form.shape) > 1 for form in getattr(module, "_float_scales", {}).values())


def _config_of(layout: Layout) -> dict[str, Any]:
    """The rules read only names, counts and which parts the model has. Other values may not be JSON."""

    def pruned(values: dict[Any, Any]) -> dict[str, Any]:
        kept = {
            key: value for key, value in values.items() if isinstance(key, str) and isinstance(value, str | int | dict)
        }
        return {key: pruned(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return pruned(layout.model.config.to_dict())


def _entry(layout: Layout, path: str, module: Any) -> Entry | None:
    if isinstance(module, QUANTIZED_EXPERTS) or holds_experts(module, path):
        place = layout.place_of_experts(path)
        stacks = {"stacked": place.is_converted, "stacked_as_in_memory": layout.is_stacked_as_in_memory(path)}
        return {"name": place.prefix, "aliases": [path], "kind": "experts"} | stacks
    if path in layout.quantized or isinstance(module, torch.nn.Linear):
        place = layout.place_of_linear(path)
        return {"name": place.prefix, "aliases": [path], "kind": "linear", "converted": place.is_converted}
    if (weight := layout.state.get(f"{path}.weight")) is not None and weight.dim() == 2:
        return {"name": layout.name_of(f"{path}.weight").removesuffix(".weight"), "aliases": [path], "kind": "other"}
    return None


def _entries(layout: Layout) -> dict[str, Entry]:
    """Every module that has a matrix, by its path."""
    modules = outside_experts(layout.model, QUANTIZED_EXPERTS, remove_duplicate=False)
    found = {path: _entry(layout, path, module) for path, module in modules}
    return {path: entry for path, entry in found.items() if entry is not None}


def _converted_entries(layout: Layout) -> Iterator[Entry]:
    """The plain matrices that the files hold in another shape than the model, such as joined Q, K and V."""
    state = {key: tensor for key, tensor in layout.state.items() if not is_experts(layout.module_of(key))}
    for keys in layout.plain_groups(state)[1]:
        for name, tensor in layout.converted_back({key: state[key].to("meta") for key in keys}).items():
            if name.endswith(".weight") and tensor.dim() == 2:
                yield {"name": parent_of(name), "kind": "other"}


def _unused_entries(source: Source) -> Iterator[Entry]:
    shapes = {name: tensor.kind.shape for name, tensor in source.unused.items()}
    formats = {name: scheme[0] for name, scheme in source.unused_schemes.items()}
    found: dict[str, Entry] = {}
    for name in shapes | formats:
        entry: Entry = {"format": formats.get(name)}
        if match := ONE_EXPERT.fullmatch(name):
            found[match[1]] = entry | {"name": match[1], "kind": "experts"}
        elif parent_of(name).endswith(".experts") and name.endswith(".down_proj"):
            found[parent_of(name)] = entry | {"name": parent_of(name), "kind": "experts"}
        elif name.endswith(".weight") and (name in formats or len(shapes[name]) == 2):
            found[parent_of(name)] = entry | {"name": parent_of(name), "kind": "linear" if name in formats else "other"}
    yield from found.values()


class Verdict(NamedTuple):
    kept: str | None  # Why the module stays as it is: "rule", "block" or "dialect".
    scale_group: str


def plan(
    layout: Layout, format: str, dialect: str | None, inputs: Mapping[str, Collection[int]], unfit: Collection[str]
) -> tuple[str, dict[str, Verdict]]:
    """The dialect, and a verdict for each candidate and each module that is quantized already.

    `inputs` has the candidates' paths, with their matrices' widths. The `unfit` ones stay as they are anyway, which
    counts for the dialect, but their verdicts say whether the rules would have taken them.
    """
    entries = {path: entry for path, entry in _entries(layout).items() if entry["kind"] != "other"}
    for path, module in layout.quantized.items():
        entries[path] |= {"format": scheme_of(module).format, "inputs": [getattr(module, "in_features", 0)]}

    def ask(left_out: Collection[str]) -> Any:
        modules = [
            entry | ({"inputs": list(inputs[path])} if path in inputs and path not in left_out else {"ignored": True})
            for path, entry in entries.items()
        ]
        return quantization_plan(format=format, dialect=dialect, config=_config_of(layout), modules=modules)

    verdicts = dict(zip(entries, ask(())["modules"], strict=True))
    return ask(unfit)["dialect"], {
        path: Verdict(verdicts[path]["kept"], verdicts[path]["scale_group"]) for path in (*inputs, *layout.quantized)
    }


class Declaration(NamedTuple):
    quantization_config: dict[str, Any]
    modelopt_config: dict[str, Any] | None
    warning: str | None


def declare(layout: Layout, schemes: Mapping[str, Scheme], is_dialect_named: bool) -> Declaration:
    """The configs of the model with the modules at these paths quantized."""
    dialects = {scheme.dialect for scheme in schemes.values()}
    if layout.source:
        dialects |= {dialect for _, dialect in layout.source.unused_schemes.values()}
    if len(dialects) != 1:
        raise NotImplementedError(
            "the model's quantized weights have changed, and no one config describes it now: counting the weights "
            f"that it does not use, it has the dialects {sorted(dialects)}"
        )
    entries = _entries(layout)
    for path, module in layout.quantized.items():
        entries[path]["has_tiles"] = any(map(_has_tiles, module.modules()))
    modules = [entry | {"format": schemes[path].format if path in schemes else None} for path, entry in entries.items()]
    taken = {entry["name"] for entry in modules}
    others = [*_converted_entries(layout), *(_unused_entries(layout.source) if layout.source else ())]
    modules += [entry for entry in others if entry["name"] not in taken]
    answer = quantization_config(
        dialect=dialects.pop(), named=is_dialect_named, config=_config_of(layout), modules=modules
    )
    return Declaration(answer["quantization_config"], answer["modelopt_config"], answer["warning"])
