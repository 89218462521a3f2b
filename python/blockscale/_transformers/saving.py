"""What `save_pretrained` needs beside the modules' state dicts."""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from .._formats import FORMATS
from .._library import VERSION
from .._modules import MoE, QuantLinear
from .experts import is_experts
from .fp8 import Fp8Linear

MODELOPT_CONFIG_NAME = "hf_quant_config.json"
PRODUCER = {"producer": {"name": "blockscale", "version": VERSION}}

# ModelOpt's quant_algo and compressed-tensors' format. They are weight-only where there is a choice.
SCHEMES = {
    "nvfp4": {"modelopt": "W4A16_NVFP4", "compressed-tensors": "nvfp4-pack-quantized"},
    "mxfp4": {"modelopt": "W4A16_MXFP4", "compressed-tensors": "mxfp4-pack-quantized", "gpt-oss": "mxfp4"},
    "mxfp8": {"modelopt": "MXFP8", "compressed-tensors": "mxfp8-quantized"},
}


@dataclasses.dataclass
class Extras:
    modelopt_config: str | None = None  # The text of the second config.
    warning: str | None = None
    tensors: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # Loaded, but part of no module.


def _names_on_disk(model: Any, paths: Iterable[str]) -> set[str]:
    keys = revert_weight_conversion(model, {f"{path}.weight": torch.empty(0) for path in paths})
    return {key.removesuffix(".weight") for key in keys}


def _ignored(model: Any) -> list[str]:
    """The modules with plain matrices, as they will be named on disk."""
    plain = [name for name, weight in model.named_parameters() if weight.dim() == 2 and name.endswith(".weight")]
    names = _names_on_disk(model, (name.removesuffix(".weight") for name in plain))
    if not isinstance(getattr(model, "lm_head", None), QuantLinear | Fp8Linear):
        names.add("lm_head")
    for name, module in model.named_modules():
        names.update([name, f"re:{name}\\..*"] * is_experts(module))
    return sorted(names)


def _modelopt_config(algorithm: dict[str, Any], ignored: list[str]) -> str:
    section = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": ignored}
    return json.dumps(PRODUCER | {"quantization": section}, indent=2) + "\n"


def declare(model: Any, format: str, dialect: str) -> str | None:
    """Gives the model the config that `blockscale quantize` writes. Returns ModelOpt's second one."""
    scheme, layout, nvfp4 = SCHEMES[format][dialect], FORMATS[format], format == "nvfp4"
    ignored = _ignored(model)
    if dialect == "gpt-oss":
        model.config.quantization_config = {"quant_method": scheme, "modules_to_not_convert": ignored}
        return None
    text = None
    weights = {"dynamic": False, "num_bits": 8 // layout.per_byte, "type": "float", "group_size": layout.block}
    group: dict[str, Any] = {"targets": ["Linear"], "weights": weights}
    config: dict[str, Any] = {"quant_method": dialect, "config_groups": {"group_0": group}, "ignore": ignored}
    if dialect == "modelopt":
        algorithm = {"quant_algo": scheme, "group_size": layout.block}
        config.update(PRODUCER | algorithm)
        text = _modelopt_config(algorithm, ignored)
    else:
        weights["strategy"] = "tensor_group" if nvfp4 else "group"
        weights.update(symmetric=True, scale_dtype="torch.float8_e4m3fn" if nvfp4 else "torch.uint8")
        group["format"] = scheme
        config.update(format=scheme, quantization_status="compressed")
    model.config.quantization_config = config
    return text


def declare_as_modelopt(model: Any) -> str | None:
    """For a model from a dialect that we only read. Its modules spell their tensors as ModelOpt does."""
    for config in (model.config, model.config.get_text_config()):
        if vars(config).get("expert_dtype") == "fp4":  # DeepSeek's dialect says so.
            del config.expert_dtype
    paths: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if isinstance(module, MoE | QuantLinear | Fp8Linear):
            format = "fp8" if isinstance(module, Fp8Linear) else module.format.removesuffix("_e5m2")
            paths.setdefault(format, []).append(path)
    if len(paths) == 1 and "fp8" not in paths:
        return declare(model, next(iter(paths)), "modelopt")
    layers: dict[str, Any] = {}
    for format, own in paths.items():
        scheme: dict[str, Any] = {"quant_algo": "FP8"}
        if format != "fp8":
            scheme = {"quant_algo": SCHEMES[format]["modelopt"], "group_size": FORMATS[format].block}
        layers |= dict.fromkeys(sorted(_names_on_disk(model, own)), scheme)
    algorithm, ignored = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, _ignored(model)
    model.config.quantization_config = {"quant_method": "modelopt", "ignore": ignored} | PRODUCER | algorithm
    return _modelopt_config(algorithm, ignored)


def _save(
    model: Any,
    extras: Extras,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **options: Any,
) -> None:
    if extras.warning is not None:
        warnings.warn(extras.warning, stacklevel=2)
    if extras.tensors:
        state_dict = extras.tensors | (model.state_dict() if state_dict is None else state_dict)
    sidecar = Path(save_directory, MODELOPT_CONFIG_NAME)
    if is_main_process and extras.modelopt_config is not None:  # First, so that push_to_hub takes it along.
        sidecar.parent.mkdir(parents=True, exist_ok=True)
        sidecar.write_text(extras.modelopt_config, encoding="utf-8")
    type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *args, **options)
    if is_main_process and extras.modelopt_config is None and sidecar.parent.is_dir():
        sidecar.unlink(missing_ok=True)  # An earlier save's would contradict these tensors.


def save_with(model: Any, extras: Extras) -> None:
    """transformers has no hook for these."""
    model.save_pretrained = functools.partial(_save, model, extras)


def refuse_to_save(*_: Any, **__: Any) -> None:
    raise NotImplementedError("each rank holds only its share of this model; load it without `parallel` to save it")
