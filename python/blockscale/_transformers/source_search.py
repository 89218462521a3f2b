"""Finds the checkpoint of a model that transformers loaded, which keeps no record of its files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from .config_files import QUANTIZATION_KEYS, StoredConfig
from .folders import CONFIG_NAME
from .names import Names
from .source import Source, identify
from .tensor_files import INDEX_NAME, SINGLE_NAME, TORCH_TYPES, StoredTensor, read_headers, weight_files

_DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_COMPARED_TENSORS = 8


def was_loaded(model: Any) -> bool:
    return getattr(model, "_weight_conversions", None) is not None and bool(model.name_or_path)


def draft_key(model: Any) -> str | None:
    """The config's key that promises draft layers. transformers builds none, so only a source has their tensors."""
    return next((key for key in _DRAFT_KEYS if getattr(model.config.get_text_config(), key, None)), None)


def _root_of(model: Any) -> Path | None:
    if Path(model.name_or_path).is_dir():
        return Path(model.name_or_path)
    revision = getattr(model.config, "_commit_hash", None)
    try:
        cached = huggingface_hub.try_to_load_from_cache(model.name_or_path, CONFIG_NAME, revision=revision)
    except ValueError:  # It is the path of a folder that is gone.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _class_that_reads(document: dict[str, Any], model: Any) -> Any:
    """The class of that config, if the model is the one that it describes, or that one's language model."""
    if any(document.get(key) for key in (*QUANTIZATION_KEYS, "transformers_weights")):
        return None
    if document.get("model_type") == model.config.model_type:
        own = {base.__name__ for base in type(model).__mro__}
        return type(model.config) if own.intersection(document.get("architectures") or own) else None
    if document.get("model_type") not in transformers.CONFIG_MAPPING or not model.can_generate():
        return None
    whole = transformers.CONFIG_MAPPING[document["model_type"]]
    return whole if whole.sub_configs.get("text_config") is type(model.config) else None


def _depth(values: dict[str, Any]) -> Any:
    return (values.get("text_config") or values).get("num_hidden_layers")


def _is_same(stored: StoredTensor, tensor: Tensor) -> bool:
    if tensor.is_meta or stored.kind.dtype not in TORCH_TYPES:
        return False
    return torch.equal(stored.load().to(tensor.dtype), tensor.cpu())


def _read(folder: Path, model: Any, state: Mapping[str, Tensor], names: Names) -> tuple[Source, bool] | None:
    """The folder as the model's source, and whether a sample of their matrices is the same.

    A model with another head or fewer layers is a new model, and has no source.
    """
    # transformers reads safetensors under no other name.
    if not (folder / CONFIG_NAME).exists() or not any((folder / name).exists() for name in (SINGLE_NAME, INDEX_NAME)):
        return None
    document, files = json.loads((folder / CONFIG_NAME).read_bytes()), weight_files(folder)
    config_class = _class_that_reads(document, model)
    if config_class is None or not all(map(os.path.exists, files)):
        return None
    config = StoredConfig.read(folder, config_class, model)
    if _depth(config.values) != _depth(model.config.to_dict()):
        return None
    stored, metadata = read_headers(files)
    declared = document.get("dtype") or document.get("torch_dtype")
    dtype = model.dtype if declared in (None, str(model.dtype).removeprefix("torch.")) else None
    source = Source(config, [identify(path) for path in files], metadata, dtype)
    source.sort_tensors(stored, stored, state, names)
    for name in list(source.unused):  # A module that was changed since loading has given these up.
        path, own = names.module_of(name)
        if path is not None and own in ("weight", "bias"):
            del source.unused[name]
    matrices = sorted((key for key in source.names if state[key].dim() == 2), key=lambda key: state[key].numel())
    return source, all(_is_same(stored[source.names[key]], state[key]) for key in matrices[:_COMPARED_TENSORS])


def _search(model: Any, state: Mapping[str, Tensor], names: Names) -> Source | None:
    """A model that was loaded with `subfolder` names only the folder above, so its values must tell."""
    root = _root_of(model)
    if root is None:
        return None
    found: list[Source] = []
    for folder in (root, *sorted(path.parent for path in root.glob(f"*/{CONFIG_NAME}"))):
        if (candidate := _read(folder, model, state, names)) is not None:
            source, is_same = candidate
            if is_same:
                return source
            found.append(source)
    # The model has been trained since. A choice among several matters only if tensors would be copied.
    is_plain = len(found) == 1 or not any(source.unused for source in found)
    return found[0] if found and is_plain else None


def find_source(model: Any, state: Mapping[str, Tensor], names: Names, given: Path | None) -> Source | None:
    if given is None:
        source = _search(model, state, names) if was_loaded(model) else None
    elif (candidate := _read(given, model, state, names)) is not None:
        source = candidate[0]
    else:
        raise ValueError(
            f"source is {str(given)!r}, which holds no unquantized safetensors checkpoint of a {type(model).__name__} "
            "with this model's number of layers"
        )
    if source is not None:
        source.hold_small_tensors()
    return source
