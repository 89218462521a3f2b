"""Loads a checkpoint as a transformers model with packed layers."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto.auto_factory import _get_model_class
from transformers.utils.logging import tqdm

from .. import _static_scales, distributed
from .._checkpoint import Checkpoint
from .._float_scales import FP8
from .._formats import Device, choose
from .._modules import QuantLinear
from .._packing import DTYPES
from .config_files import MODELOPT_CONFIG_NAME, QUANTIZATION_KEYS, StoredConfig, read_text
from .experts import STACK_NAMES, Call
from .fast import speed_up
from .folders import restore_after_kill
from .grouped_experts import keep_beside
from .layout import quantized_modules
from .module_mapping import ModuleMapping, StoredFp8, StoredLayer, StoredLinear, StoredMoe
from .names import Names, parent_of
from .options import HUB_OPTIONS, for_transformers, take_config, take_dtype, take_placement
from .packed_experts import pack_experts, replace_experts
from .placeholders import free_rooms, load_around_placeholders
from .quantizing import Request, quantize_model, request_for
from .rules import scheme_of
from .saving import Extras, set_extras
from .source import Original, Source, identify
from .streaming import load_and_quantize
from .structure import MLP_NAMES, is_elementwise_mlp, replace_module
from .tensor_files import StoredTensor, lazy_tensors, read_headers, weight_files

_TOWER = re.compile("vis|image|img")
PARALLEL_EXPERTS: dict[str, Callable[..., torch.nn.Module]] = {
    "experts": distributed.ExpertParallelMoE,
    "tensor": distributed.TensorParallelMoE,
}


def _root_of(name: str | os.PathLike[str], subfolder: str, hub_options: Mapping[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise NotImplementedError(f"{name} is a file, but a whole model loads only from a Hugging Face folder")
    if not isinstance(name, str) or name.startswith(("/", ".")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    *wanted, deeper = (str(PurePosixPath(subfolder, pattern)) for pattern in ("*.safetensors", "*.json", "*/*"))
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=deeper, **hub_options))


def _take_quantization_config(config: Any) -> Any:
    owners = [config, config.get_text_config()]
    found = [vars(owner).pop(key, None) for owner in owners for key in QUANTIZATION_KEYS]
    return next(filter(None, found), None)


def _class_of(config: Any, names: Iterable[str]) -> Any:
    """The class that the config names. A multimodal model's files may hold its language model alone."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    fits = getattr(named, "config_class", None) in (type(config), type(config.get_text_config()))
    is_causal = type(config) in transformers.AutoModelForCausalLM._model_mapping
    if is_causal and "vision_config" in config.sub_configs and not any(_TOWER.search(name) for name in names):
        return transformers.AutoModelForCausalLM
    if fits:
        return named
    is_multimodal = type(config) in transformers.AutoModelForImageTextToText._model_mapping
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal and not is_causal
        else transformers.AutoModelForCausalLM
    )


def _concrete_class(model_class: Any, config: Any) -> tuple[Any, Any]:
    """The class and its config, which is the text config if the class is a multimodal model's language model."""
    if hasattr(model_class, "_model_mapping"):  # An auto class would load only from a path.
        if type(config) not in model_class._model_mapping:
            raise ValueError(f"{model_class.__name__} has no {config.model_type} model; pass another model_class")
        model_class = _get_model_class(config, model_class._model_mapping)
    is_text_only = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_only else config


def _dtype_for(dtype: torch.dtype | str, config: Any, on_gpu: bool) -> torch.dtype:
    if dtype == "auto":
        dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        dtype = torch.bfloat16 if on_gpu and dtype == torch.float32 else dtype
    found: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    chosen: torch.dtype = choose(DTYPES, found, "dtype")
    return chosen


def _build_linear(
    layer: StoredLinear, role: str | None, parallel: str | None, group: Any, **options: Any
) -> torch.nn.Module:
    if parallel == "tensor":
        if role == "down_proj":
            return distributed.RowParallelLinear(layer.weight, layer.bias, group=group, **options)
        return distributed.ColumnParallelLinear(layer.weight, layer.bias, gather=not role, group=group, **options)
    packed = QuantLinear.from_weights(layer.weight, layer.bias, **options)
    packed._carried, packed._float_scales = layer.beside.carried, layer.beside.float_scales
    return packed


def _build_experts(
    stored: StoredMoe, original: Any, parallel: str | None, group: Any, **options: Any
) -> torch.nn.Module:
    layer = stored.layer
    if parallel and layer.call is not Call.ALL_EXPERTS:  # Every rank keeps the few shared experts whole.
        if layer.activation is None:
            raise NotImplementedError(
                f"parallel is {parallel!r}, but a {type(original).__name__} cannot be shared between ranks"
            )
        options.update(layer.activation.options(), part_names=stored.part_names)
        return PARALLEL_EXPERTS[parallel](stored.experts, group=group, **options)
    packed = pack_experts(original, layer, stored.experts, stored.part_names, **options)
    keep_beside(packed, stored.beside.carried, stored.beside.float_scales)
    return packed


def _static_scales_of(layer: StoredLinear | StoredMoe, path: str) -> dict[str, float]:
    tensors = layer.beside.only_in_file or layer.beside.carried
    if isinstance(layer, StoredLinear):
        return {"input_scale": _static_scales.largest(tensors.items(), path)}
    return _static_scales.of_experts(tensors, layer.part_names[-1], path)


def _replace_placeholder(model: Any, path: str, layer: StoredLayer, role: str | None, **options: Any) -> None:
    placeholder = model.get_submodule(path)
    if isinstance(layer, StoredFp8):
        replace_module(model, path, layer.build(placeholder.room.device))
        return
    options.update(device=placeholder.room.device, dialect=layer.beside.dialect)
    if layer.parts()[0].weight.format == FP8:  # Their kernels take the activations only as they are given.
        options["activations"] = None
    if options["activations"] == _static_scales.STATIC:
        options |= _static_scales_of(layer, path)
    if isinstance(layer, StoredLinear):
        replace_module(model, path, _build_linear(layer, role, **options))
    else:
        replace_experts(model, path, layer.layer, _build_experts(layer, placeholder.original(), **options))


def _roles_in_mlps(model: Any, layers: Mapping[str, StoredLayer]) -> dict[str, str]:
    """Finds the MLPs whose three layers need only one all-reduce, and gives each such layer's own name."""
    roles: dict[str, str] = {}
    for parent in [path.removesuffix(".down_proj") for path in layers if path.endswith(".down_proj")]:
        names = {f"{parent}.{name}": name for name in MLP_NAMES}
        formats = [part.weight.format for part in map(layers.get, names) if isinstance(part, StoredLinear)]
        if formats == formats[:1] * 3 and formats and is_elementwise_mlp(model.get_submodule(parent)):
            roles |= names
    return roles


def _warn_of_offloading(model: Any, layers: Mapping[str, StoredLayer]) -> None:
    """accelerate moves parameters in and out, but each device has its own layout for packed weights."""
    places = getattr(model, "hf_device_map", {})
    resident = []
    for path in layers:
        owner = max((key for key in places if not key or f"{path}.".startswith(f"{key}.")), key=len, default=None)
        place, device = places.get(owner), model.get_submodule(path).room.device
        if place == "disk" or (str(place) == "cpu" and device.type != "cpu"):
            resident.append((path, device))
    if resident:
        warnings.warn(
            f"device_map offloads {len(resident)} quantized layers, such as {resident[0][0]}, but they cannot be "
            f"offloaded, and stay in the memory of {resident[0][1]}",
            stacklevel=4,
        )


def _replace_placeholders(model: Any, layers: Mapping[str, StoredLayer], device: Device | None, **options: Any) -> None:
    roles = _roles_in_mlps(model, layers) if options["parallel"] == "tensor" else {}
    free_rooms(model, layers, device)
    with tqdm(total=sum(layer.bytes for layer in layers.values()), desc="Packing", unit="B", unit_scale=True) as bar:
        for path, layer in layers.items():
            _replace_placeholder(model, path, layer, roles.get(path), **options)
            bar.update(layer.bytes)


def _check_beside_experts(mapping: ModuleMapping, unused: Iterable[str], folder: Path) -> None:
    """The library has checked what lies beside each weight. Anything else among the experts could change a result."""
    owners = {mapping.prefixes[path]: path for path in mapping.experts}
    weights = {parent_of(name) for path in owners.values() for name in mapping.tensor_names[path]} - owners.keys()
    for name in unused:
        prefix = parent_of(name)
        while prefix and prefix not in owners and prefix not in weights:
            prefix = parent_of(prefix)
        is_beside_stack = name.removeprefix(f"{prefix}.").startswith(STACK_NAMES)
        if prefix in owners and not is_beside_stack:
            raise NotImplementedError(f"{folder}: has {name}, which the experts of {owners[prefix]} have no place for")


def _note_quantized(source: Source, model: Any, mapping: ModuleMapping, stored: Mapping[str, StoredTensor]) -> None:
    """Notes how the checkpoint spells each quantized weight, so that a save spells it alike."""
    source.prefixes |= mapping.prefixes
    source.unused_schemes = mapping.unused
    source.unused |= {name: stored[name].for_keeping() for name in mapping.unused_tensors}
    for path, layer in mapping.layers.items():
        if isinstance(layer, StoredFp8):
            continue
        module, names = model.get_submodule(path), mapping.tensor_names[path]
        own = {
            f"{mapping.prefixes[path]}.{key}" for key in (*module._keys(layer.beside.dialect), *layer.beside.carried)
        }
        if own == set(names) and not layer.beside.is_reordered:
            source.kinds |= {name: stored[name].kind for name in names}
        else:
            source.respelled[path] = Original(layer.parts(), {name: stored[name] for name in names})
    # What lies beside such a weight, like torchao's scale for activations, is in its dialect and is saved only with it.
    originals = (*source.respelled.values(), *source.decoded.values())
    owners = {parent_of(name): original for original in originals for name in original.tensors}
    for name in [name for name in source.unused if parent_of(name) in owners]:
        owners[parent_of(name)].tensors[name] = source.unused.pop(name)


def _load_quantized(
    model_class: Any, folder: Path, checkpoint: Checkpoint, stored: dict[str, StoredTensor], **options: Any
) -> tuple[Any, ModuleMapping, list[str], dict[str, Any]]:
    """Also returns the names of the tensors that transformers was given, and its report."""
    tensors = lazy_tensors(weight_files(folder))
    mappings: list[ModuleMapping] = []

    def choose_layers(model: Any) -> tuple[dict[str, int], list[str]]:
        mappings.append(ModuleMapping(model, checkpoint, tensors, stored))
        return {path: layer.bytes for path, layer in mappings[0].layers.items()}, list(mappings[0].unused)

    model, report = load_around_placeholders(model_class, folder, tensors, choose_layers, **options)
    given = list(tensors)
    tensors.clear()
    return model, mappings.pop(), given, report


def _take_request(
    format: str | None, activations: str | None, parallel: str | None, options: dict[str, Any]
) -> Request | None:
    chosen = {
        name: options.pop(name) for name in ("dialect", "ignore", "experts_only", "search_scales") if name in options
    }
    if format is None:
        if chosen:
            raise ValueError(f"{min(chosen)} was given without quantize")
        return None
    if parallel is not None:
        raise NotImplementedError("quantize and parallel were both given; quantize and save the model first")
    return request_for(format, activations, **chosen)


def _find_folder(name: str | os.PathLike[str], options: dict[str, Any]) -> Path:
    subfolder = options.pop("subfolder", None) or ""
    folder = _root_of(name, subfolder, {key: options.pop(key) for key in HUB_OPTIONS if key in options}) / subfolder
    if not folder.is_dir():
        raise FileNotFoundError(f"{name} has no subfolder {subfolder}")
    restore_after_kill(folder)
    if (folder / "adapter_config.json").exists():
        raise NotImplementedError(
            f"{folder / 'adapter_config.json'}: an adapter in the model's folder is not supported; load the model "
            "from a folder of its own, and then the adapter with peft.PeftModel.from_pretrained"
        )
    return folder


def from_pretrained(
    name: str | os.PathLike[str],
    device: Device | None,
    dtype: torch.dtype | str,
    activations: str | None,
    parallel: str | None,
    group: Any,
    model_class: Any,
    quantize: str | None,
    **options: Any,
) -> Any:
    request = _take_request(quantize, activations, parallel, options)
    choose({None: None} | PARALLEL_EXPERTS, parallel, "parallel")
    if group is not None and parallel is None:
        raise ValueError("group was given without parallel")
    device, device_map = take_placement(device, options)
    asked_dtype, wants_report = take_dtype(dtype, options), options.pop("output_loading_info", False)
    folder = _find_folder(name, options)
    checkpoint = Checkpoint(folder)
    if not checkpoint.names and request is None:
        raise ValueError(f"{name} is not quantized; pass quantize='nvfp4', or call blockscale.quantize_model")
    files = weight_files(folder)
    stored, metadata = read_headers(files)
    config, config_class = take_config(folder, options)
    quantization_config = _take_quantization_config(config)
    model_class, config = _concrete_class(model_class or _class_of(config, stored), config)
    options = for_transformers(folder, model_class, config, options)
    on_gpu = torch.cuda.is_available() if device_map else device is not None and torch.device(device).type == "cuda"
    dtype = _dtype_for(asked_dtype, config, on_gpu)
    has_own_dtype = asked_dtype == "auto" or dtype == config.dtype

    options.update(config=config, dtype=dtype, device_map=device_map)
    keeps_attention = options.get("attn_implementation") is not None
    if request is not None and not checkpoint.names:
        model, report = load_and_quantize(model_class, folder, request, device, **options)
        model.config.name_or_path = model.name_or_path = str(name)
        speed_up(model, keeps_attention)
        return (model, report) if wants_report else model

    model, mapping, given, report = _load_quantized(model_class, folder, checkpoint, stored, **options)
    stored_config, own_dtype = StoredConfig.read(folder, config_class, model), model.dtype if has_own_dtype else None
    source = Source(stored_config, [identify(path) for path in files], metadata, own_dtype, quantization_config)
    source.decoded = mapping.decoded
    state = model.state_dict()
    source.sort_tensors(given, stored, state, Names(model, state))
    _check_beside_experts(mapping, source.unused, folder)
    _warn_of_offloading(model, mapping.layers)
    options = {"parallel": parallel, "group": group, "dtype": dtype, "activations": activations}
    _replace_placeholders(model, mapping.layers, device, **options)

    model.config.name_or_path = model.name_or_path = str(name)
    if quantization_config is not None:
        model.config.quantization_config = copy.deepcopy(quantization_config)
    if parallel:
        extras = Extras(refusal="each rank holds only its share of this model; load it without `parallel` to save it")
    else:
        _note_quantized(source, model, mapping, stored)
        source.hold_small_tensors()
        schemes = {path: scheme_of(module) for path, module in quantized_modules(model)}
        if report["missing_keys"]:  # The checkpoint's config does not say that the new head is unquantized.
            schemes = {}
        extras = Extras(read_text(folder / MODELOPT_CONFIG_NAME), source=source, schemes=schemes)
    set_extras(model, extras)
    if request is not None:
        quantize_model(model, request, None)
    speed_up(model, keeps_attention)
    return (model, report) if wants_report else model
