"""`save_pretrained` for a model with quantized layers."""

import copy
import dataclasses
import fnmatch
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import convert_file_size_to_int

from .._packed_module import without_packed_state
from . import config_files, counting
from .config_files import MODELOPT_CONFIG_NAME, Document
from .contents import Contents
from .folders import CONFIG_NAME, staged
from .layout import Layout, quantized_modules
from .rules import Scheme, declare, scheme_of
from .source import Source
from .source_search import draft_key
from .structure import holds_adapter
from .tensor_files import INDEX_NAME, SINGLE_NAME, earlier_weight_files, write_shards

_ATTRIBUTE = "_blockscale_extras"
# The values that mean what we do anyway.
_FIXED_OPTIONS = {"variant": None, "save_original_format": True, "distributed_checkpoint": False}


# Models that were pickled earlier name this class and `_save`, and may lack any field after `tensors`.
@dataclasses.dataclass
class Extras:
    """What a save needs beside the modules' state dicts."""

    modelopt_config: str | None = None  # The text of hf_quant_config.json.
    warning: str | None = None
    tensors: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # They join the state dict.
    source: Source | None = None
    schemes: dict[str, Scheme] | None = None  # The quantized modules that the model's config describes.
    refusal: str | None = None  # Why the model cannot be saved.
    job: Any = None  # What an interrupted `quantize_model` has left to do.
    has_lost_source: bool = False  # The model came from files that could not be found or read.


def extras_of(model: Any) -> Extras | None:
    extras: Extras | None = vars(model).get(_ATTRIBUTE)
    return extras


def set_extras(model: Any, extras: Extras | None) -> None:
    """The models inside this one are marked too, since one of them may be saved by itself."""
    for module in reversed(list(model.modules())):  # An interrupt leaves the model's own extras as they were.
        if extras is None:
            vars(module).pop(_ATTRIBUTE, None)
        elif module is model:
            vars(module)[_ATTRIBUTE] = extras
        elif isinstance(module, transformers.PreTrainedModel):
            vars(module)[_ATTRIBUTE] = Extras(schemes={}, refusal=extras.refusal)


def as_text(document: Document | None) -> str | None:
    return None if document is None else json.dumps(document, indent=2) + "\n"


def _config_document(model: Any, source: Source | None) -> Document:
    document = source.config.updated(model.config) if source else config_files.document_of(model)
    if source is None or source.dtype != model.dtype:
        config_files.set_dtype(document, model.dtype)
    return document


def _keep_kv_cache_settings(old: Any, new: Any) -> None:
    """They do not depend on which layers are packed, and their scales are saved."""
    if isinstance(old, dict) and isinstance(new, dict) and ("quant_algo" in old) == ("quant_algo" in new):
        new.update({key: value for key, value in old.items() if key.startswith("kv_cache")})
        _keep_kv_cache_settings(old.get("quantization"), new.get("quantization"))


def _remaining_files(folder: Path, extras: Extras) -> set[str]:
    """The names that a save there leaves in place. Raises for one that a loader would use with the new model."""
    names = {path.name for path in folder.glob("*")} - set(_superseded(folder, extras)) if folder.is_dir() else set()
    for name in sorted(names):
        if name == "adapter_config.json" or fnmatch.fnmatchcase(name, "consolidated*.safetensors"):
            raise FileExistsError(
                f"{folder / name} would be loaded over or in place of the saved model; move it, or save elsewhere"
            )
    return names


def _superseded(folder: Path, extras: Extras) -> list[str]:
    own = extras.source.own_files_in(folder) if extras.source else []
    return [*earlier_weight_files(folder), *own, MODELOPT_CONFIG_NAME]


def _write(folder: Path, model: Any, extras: Extras, state_dict: Any, max_bytes: int, needs_index: bool) -> None:
    source = extras.source
    layout = Layout(model, source)
    contents = Contents(layout, state_dict, extras.tensors)
    schemes = {path: scheme_of(module) for path, module in layout.quantized.items()}
    quantization_config, sidecar = getattr(model.config, "quantization_config", None), extras.modelopt_config
    came_undeclared = source is not None and source.is_quantized and not source.quantization_config
    is_declared = bool(quantization_config or came_undeclared)
    as_loaded = is_declared and extras.schemes in (None, schemes) and contents.has_original_values()
    warning = extras.warning
    if not schemes and not as_loaded and not (source and source.unused_schemes):  # Every layer has been unpacked.
        quantization_config = sidecar = warning = None
    elif not as_loaded:
        declaration = declare(layout, schemes, is_dialect_named=warning is not None)
        _keep_kv_cache_settings(quantization_config, declaration.quantization_config)
        _keep_kv_cache_settings(sidecar and json.loads(sidecar), declaration.modelopt_config)
        quantization_config, sidecar = declaration.quantization_config, as_text(declaration.modelopt_config)
        warning = declaration.warning
    if warning is not None:
        warnings.warn(warning, stacklevel=4)

    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    document = _config_document(model, source)
    if not as_loaded or source is None or quantization_config != source.quantization_config:
        config_files.set_quantization_config(document, copy.deepcopy(quantization_config))
    for name, text in ((CONFIG_NAME, as_text(document)), (MODELOPT_CONFIG_NAME, sidecar)):
        if text is not None:
            (folder / name).write_text(text, encoding="utf-8")
    config_files.write_generation_config(folder, model, source.config if source else None)
    metadata = source.metadata if source and as_loaded else {}
    write_shards(folder, lambda: contents.produce(as_loaded), max_bytes, metadata, needs_index)


def _push(folder: Path, names: list[str], token: Any, options: dict[str, Any]) -> None:
    hub = huggingface_hub.HfApi(token=token)
    repo_id = options.pop("repo_id", None) or folder.resolve().name
    commit = {key: options.pop(key) for key in ("commit_message", "create_pr") if key in options}
    repo_id = hub.create_repo(repo_id, exist_ok=True, **options).repo_id
    stale = [SINGLE_NAME, INDEX_NAME, "model-*-of-*.safetensors", MODELOPT_CONFIG_NAME]
    hub.upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=names, delete_patterns=stale, **commit)


def _save(
    model: Any,
    extras: Extras,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> None:
    if extras.refusal is not None:
        raise NotImplementedError(extras.refusal)
    if holds_adapter(model):
        raise NotImplementedError(
            "the model holds PEFT's layers; a PeftModel saves its adapters with save_pretrained, and gives a model "
            "that can be saved with unload() or merge_and_unload()"
        )
    if extras.has_lost_source and (key := draft_key(model)):
        raise FileNotFoundError(
            f"the config has {key}, but the draft layers are only in the files of {model.name_or_path!r}, which could "
            f"not be found, are already quantized or no longer fit the model; pass their folder to quantize_model as "
            f"`source`, or set the config's {key} to 0 to save without them"
        )
    options.pop("save_peft_format", None)  # It concerns only adapters.
    options["variant"] = variant
    for name, usual in _FIXED_OPTIONS.items():
        if (value := options.pop(name, usual)) != usual:
            raise NotImplementedError(f"{name} is {value!r}, which is not supported for a quantized model")
    max_bytes = convert_file_size_to_int(max_shard_size or "50GB")
    if not model.should_save_on_this_rank(is_main_process):
        return

    # Without an index, engines load every .safetensors file of the folder.
    needs_index = any(name.endswith(".safetensors") for name in _remaining_files(Path(save_directory), extras))
    with staged(save_directory, lambda folder: _superseded(folder, extras)) as staging:
        _write(staging, model, extras, state_dict, max_bytes, needs_index)
        names = [path.name for path in staging.iterdir()]
    if push_to_hub:
        _push(Path(save_directory), names, token, options)


def _extras_for_saving(model: Any) -> Extras | None:
    """None if the model is for transformers to save."""
    marked = [extras for module in model.modules() if (extras := extras_of(module))]
    if not marked:
        return None
    refusal = next(filter(None, (extras.refusal for extras in marked)), None)
    extras = extras_of(model) or Extras(schemes={}, refusal=refusal)
    is_ours = extras.source or extras.refusal or extras.schemes or next(quantized_modules(model), None)
    return extras if is_ours else None


def _install() -> None:
    """transformers has no hook for writing the files.

    A method on the instance would hold the model in a reference cycle, and a subclass would change its type. So the
    base class's method is wrapped, and every other model passes straight through.
    """
    plain = transformers.PreTrainedModel.save_pretrained

    @functools.wraps(plain)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapters.
            with without_packed_state():
                return plain(model, *arguments, **options)
        extras = _extras_for_saving(model)
        return plain(model, *arguments, **options) if extras is None else _save(model, extras, *arguments, **options)

    transformers.PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]


_install()
counting.install()
