"""Loads a quantized checkpoint. transformers loads the plain tensors around placeholders, which we then replace."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import safe_open
from transformers.models.auto.auto_factory import _get_model_class
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import distributed
from .._checkpoint import Checkpoint
from .._formats import Device, choose
from .._modules import MoE, QuantLinear
from .._packing import DTYPES
from .module_mapping import Claim, Claims, Fp8Claim, LinearClaim, MoeClaim
from .saving import MODELOPT_CONFIG_NAME, Extras, declare_as_modelopt, refuse_to_save, save_with
from .structure import MLP_NAMES, is_elementwise_mlp
from .unused_tensors import sort_leftovers

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
PARALLEL_EXPERTS: dict[str, Callable[..., torch.nn.Module]] = {
    "experts": distributed.ExpertParallelMoE,
    "tensor": distributed.TensorParallelMoE,
}


class _Hook(QuantizationConfigMixin):
    """A quantizer is the one way to be called between the making of a model and its loading."""

    def __init__(self, prepare: Callable[[Any], None]) -> None:
        self.quant_method = "blockscale"  # type: ignore[assignment]
        self.prepare = prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("blockscale")
class _HookCaller(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.prepare(model)  # type: ignore[attr-defined]


class _Placeholder(torch.nn.Module):
    """Has the size of the module to come, for a device map to reckon with."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)


def _root_of(name: str | os.PathLike[str], subfolder: str, hub_options: Mapping[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise NotImplementedError(f"{name} is a file, but a whole model loads only from a Hugging Face folder")
    if not isinstance(name, str) or name.startswith(("/", ".")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    *wanted, deeper = (str(PurePosixPath(subfolder, pattern)) for pattern in ("*.safetensors", "*.json", "*/*"))
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=deeper, **hub_options))


def _lazy_tensors(folder: Path) -> dict[str, Any]:
    """The same files as the library reads, which has checked the index."""
    paths = [folder / "model.safetensors"]
    if not paths[0].exists():
        index = folder / "model.safetensors.index.json"
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else None
        paths = [folder / shard for shard in shards] if shards else list(folder.glob("*.safetensors"))
    files = [safe_open(path, "pt") for path in paths]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _take_quantization_config(config: Any) -> Any:
    owners = [config, config.get_text_config()]
    found = [vars(owner).pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")]
    return next(filter(None, found), None)


def _concrete_class(model_class: Any, config: Any) -> tuple[Any, Any]:
    """And its config, which is the text's for the language model of a multimodal one. Auto classes need a path."""
    if hasattr(model_class, "_model_mapping"):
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


def _check_loading(model: Any, shapes: Mapping[str, torch.Size], missing: set[str], folder: Path) -> None:
    """transformers would fill a missing tensor with noise, and under a quantizer it takes one of any shape."""
    if missing:
        raise ValueError(
            f"{folder}: has no tensor for {min(missing)}" + f" or {len(missing) - 1} more" * (len(missing) > 1)
        )
    for key, tensor in model.state_dict().items():
        if tensor.shape != shapes[key]:
            raise ValueError(
                f"{folder}: {key} is {list(tensor.shape)}, but the model's config needs {list(shapes[key])}"
            )


def _build(claim: Claim, role: str | None, parallel: str | None, group: Any, **options: Any) -> torch.nn.Module:
    if isinstance(claim, Fp8Claim):
        return claim.build(options["device"])
    options["dialect"] = claim.dialect
    packed: QuantLinear | MoE
    if isinstance(claim, LinearClaim):
        if parallel == "tensor":
            if role == "down_proj":
                return distributed.RowParallelLinear(claim.weight, claim.bias, group=group, **options)
            return distributed.ColumnParallelLinear(claim.weight, claim.bias, gather=not role, group=group, **options)
        packed = QuantLinear.from_weights(claim.weight, claim.bias, **options)
    else:
        options.update(claim.activation.options(), part_names=claim.part_names)
        if parallel:
            return PARALLEL_EXPERTS[parallel](claim.experts, group=group, **options)
        packed = MoE.from_weights(claim.experts, **options)
    packed._carried = claim.carried
    return packed


def _roles_in_mlps(model: Any, claims: Mapping[str, Claim]) -> dict[str, str]:
    """The own names of the layers, in threes, that need only one sum between them. Any other gathers its output."""
    roles: dict[str, str] = {}
    for parent in [path.removesuffix(".down_proj") for path in claims if path.endswith(".down_proj")]:
        names = {f"{parent}.{name}": name for name in MLP_NAMES}
        formats = [part.weight.format for part in map(claims.get, names) if isinstance(part, LinearClaim)]
        if formats == formats[:1] * 3 and formats and is_elementwise_mlp(model.get_submodule(parent)):
            roles |= names
    return roles


def _warn_of_offloading(model: Any, claims: Mapping[str, Claim]) -> None:
    """accelerate moves parameters in and out, but each device has its own layout for packed weights."""
    places = getattr(model, "hf_device_map", {})
    resident = []
    for path in claims:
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


def _replace_placeholders(model: Any, claims: Mapping[str, Claim], device: Device | None, **options: Any) -> None:
    roles = _roles_in_mlps(model, claims) if options["parallel"] == "tensor" else {}
    for path in claims:  # All first, so that the allocator is not left with their blocks.
        placeholder = model.get_submodule(path)
        placeholder.room = placeholder.room.new_empty(0)
    torch.cuda.empty_cache()
    if device is not None:
        model.to(device)
    with tqdm(total=sum(claim.bytes for claim in claims.values()), desc="Packing", unit="B", unit_scale=True) as bar:
        for path, claim in claims.items():
            placeholder = model.get_submodule(path)
            module = _build(claim, roles.get(path), device=placeholder.room.device, **options).eval()
            if hook := getattr(placeholder, "_hf_hook", None):
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(module, hook)
            model.set_submodule(path, module)
            bar.update(claim.bytes)


def _is_respelled(quantization_config: Any, claims: Mapping[str, Claim]) -> bool:
    """Whether the modules' state dicts have other names than the config promises."""
    method = (quantization_config or {}).get("quant_method")
    has_stacks = any(isinstance(claim, MoeClaim) and claim.dialect == "gpt-oss" for claim in claims.values())
    return method in ("torchao", "fp8", "mxfp4") and not has_stacks


def from_pretrained(
    name: str | os.PathLike[str],
    device: Device | None,
    dtype: torch.dtype | str,
    activations: str | None,
    parallel: str | None,
    group: Any,
    model_class: Any,
    **options: Any,
) -> Any:
    choose({None: None} | PARALLEL_EXPERTS, parallel, "parallel")
    device_map = options.pop("device_map", None)
    if device is not None and device_map is not None:
        raise ValueError("device and device_map were both given")
    if not isinstance(device_map, dict | None) and device_map not in (
        "auto",
        "balanced",
        "balanced_low_0",
        "sequential",
    ):
        device, device_map = device_map, None

    subfolder = options.pop("subfolder", None) or ""
    folder = _root_of(name, subfolder, {key: options.pop(key) for key in HUB_OPTIONS if key in options}) / subfolder
    if not folder.is_dir():
        raise FileNotFoundError(f"{name} has no subfolder {subfolder}")
    checkpoint = Checkpoint(folder)
    if not checkpoint.names:
        raise ValueError(f"{name} is not quantized; load it with transformers, and call blockscale.quantize_model")
    options["trust_remote_code"] = False  # Only transformers' own classes of experts are known.
    config, options = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
    quantization_config = _take_quantization_config(config)
    model_class, config = _concrete_class(model_class or transformers.AutoModelForCausalLM, config)
    on_gpu = torch.cuda.is_available() if device_map else device is not None and torch.device(device).type == "cuda"
    dtype = _dtype_for(dtype, config, on_gpu)
    if (folder / "generation_config.json").exists() and "generation_config" not in options:
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)

    tensors = _lazy_tensors(folder)
    claims: dict[str, Claim] = {}
    shapes: dict[str, torch.Size] = {}
    unclaimed: dict[str, Any] = {}
    dropped: list[str] = []

    def prepare(model: Any) -> None:
        with torch.device("cpu"):  # transformers has made the meta device the default.
            found = Claims(model, checkpoint, tensors)
        claims.update(found.by_module)
        unclaimed.update(found.unclaimed)
        dropped.extend(found.dropped)
        for path, claim in claims.items():
            model.set_submodule(path, _Placeholder(claim.bytes if device_map else 0))
            parent = model.get_submodule(path.rpartition(".")[0])
            # Some initialisers reach for their children's weights.
            parent._is_hf_initialized = not parent._buffers
        shapes.update({key: tensor.shape for key, tensor in model.state_dict().items()})

    options.update(config=config, state_dict=tensors, dtype=dtype, device_map=device_map)
    model, report = model_class.from_pretrained(
        None, quantization_config=_Hook(prepare), output_loading_info=True, **options
    )
    model.hf_quantizer.remove_quantization_config(model)
    _check_loading(model, shapes, report["missing_keys"], folder)
    _warn_of_offloading(model, claims)
    _replace_placeholders(model, claims, device, parallel=parallel, group=group, dtype=dtype, activations=activations)

    model.config.name_or_path = model.name_or_path = str(name)
    if quantization_config is not None:
        model.config.quantization_config = quantization_config
    if parallel:
        model.save_pretrained = refuse_to_save
        return model
    sidecar = folder / MODELOPT_CONFIG_NAME
    extras = Extras(sidecar.read_text(encoding="utf-8-sig") if sidecar.exists() else None)
    if is_respelled := _is_respelled(quantization_config, claims):
        extras.modelopt_config = declare_as_modelopt(model)
    extras.tensors, lost = sort_leftovers(model, tensors | unclaimed, shapes, checkpoint.names if is_respelled else ())
    if lost := lost + dropped:
        names = min(lost) + f" and {len(lost) - 1} more tensors" * (len(lost) > 1)
        extras.warning = f"{names} of {name} will not be saved, since this model does not use them; an engine may"
    save_with(model, extras)
    return model
