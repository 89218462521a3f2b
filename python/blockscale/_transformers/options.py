"""`from_pretrained`'s keyword options. Each is honoured, or refused by name."""

import copy
import inspect
from pathlib import Path
from typing import Any

import transformers

from .config_files import GENERATION_CONFIG_NAME, QUANTIZATION_KEYS, load_with
from .folders import CONFIG_NAME
from .tensor_files import INDEX_NAME, SINGLE_NAME

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# transformers honours these for the layers that stay its own, and they cannot change what a packed layer computes.
_PASSED_ON = (
    "attn_implementation",
    "experts_implementation",
    "generation_config",
    "max_memory",
    "offload_folder",
    "offload_buffers",
    "tqdm_class",
)
# These change nothing when the files are safetensors that hold a quantized model.
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "offload_state_dict", "weights_only", "_fast_init")
_OFF_BY_DEFAULT = ("use_kernels", "allow_all_kernels", "ignore_mismatched_sizes", "disable_mmap")
_DEVICE_MAP_NAMES = ("auto", "balanced", "balanced_low_0", "sequential")


def _refuse(name: str, value: Any, reason: str = "which blockscale.from_pretrained does not support") -> None:
    shown = repr(value) if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    raise NotImplementedError(f"{name} is {shown}, {reason}")


def take_placement(device: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The device and the device map, of which at most one is set."""
    device_map = options.pop("device_map", None)
    if device is not None and device_map is not None:
        raise ValueError("device and device_map were both given")
    is_map = isinstance(device_map, dict | None) or device_map in _DEVICE_MAP_NAMES
    return (device, device_map) if is_map else (device_map, None)


def take_dtype(dtype: Any, options: dict[str, Any]) -> Any:
    older = options.pop("torch_dtype", None)
    if older not in (None, "auto") and dtype not in (None, "auto", older):
        raise ValueError(f"dtype is {dtype}, but torch_dtype is {older}")
    return (older if dtype in (None, "auto") else dtype) or "auto"


def take_config(folder: Path, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model's config with the options that override it, and the class that reads the folder's own."""
    for name in QUANTIZATION_KEYS:
        if (value := options.pop(name, None)) is not None:
            _refuse(name, value, "but a quantized checkpoint loads only as its own config describes it")
    if options.pop("use_safetensors", None) is False:
        _refuse("use_safetensors", False)

    # Only transformers' own classes of experts are known.
    config = own = load_with(transformers.AutoConfig, folder / CONFIG_NAME, trust_remote_code=False)
    if options.pop("trust_remote_code", None) and getattr(own, "auto_map", None):
        _refuse(
            "trust_remote_code", True, "but the checkpoint's own code cannot run; leave it out to use transformers'"
        )
    if getattr(own, "transformers_weights", None) not in (None, SINGLE_NAME, INDEX_NAME):
        _refuse(f"{folder / CONFIG_NAME}: transformers_weights", own.transformers_weights)
    if (given := options.pop("config", None)) is not None:
        if not isinstance(given, transformers.PreTrainedConfig):
            given = transformers.AutoConfig.from_pretrained(given, trust_remote_code=False)
        if type(given) not in (type(own), type(own.get_text_config())):
            _refuse("config", given, f"but the checkpoint's is a {type(own).__name__}")
        config = copy.deepcopy(given)
    return config, type(own)


def _override(config: Any, name: str, value: Any) -> None:
    if isinstance(value, dict) and isinstance(part := getattr(config, name), transformers.PreTrainedConfig):
        for key, item in value.items():
            _override(part, key, item)
    elif hasattr(config, name):
        setattr(config, name, value)
    else:
        raise TypeError(f"{type(config).__name__} has no {name}")


def for_transformers(folder: Path, model_class: Any, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Sets in `config` the options that name its keys, and returns those for the model's own `from_pretrained`."""
    passed = {}
    for name, value in options.items():
        if name in _PASSED_ON or name in inspect.signature(model_class.__init__).parameters:
            passed[name] = value
        elif hasattr(config, name) and name not in ("fusion_config", "distributed_config"):
            _override(config, name, value)
        elif not (name in _WITHOUT_EFFECT or value is None or (value is False and name in _OFF_BY_DEFAULT)):
            _refuse(name, value)
    if (folder / GENERATION_CONFIG_NAME).exists() and passed.get("generation_config") is None:
        passed["generation_config"] = load_with(model_class.generation_config_class, folder / GENERATION_CONFIG_NAME)
    return passed
