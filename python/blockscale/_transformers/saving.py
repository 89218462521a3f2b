"""What `save_pretrained` needs beside the modules' state dicts."""

import dataclasses
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

from .._formats import FORMATS
from .._library import VERSION

MODELOPT_CONFIG_NAME = "hf_quant_config.json"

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


def declare(model: Any, format: str, dialect: str, ignored: list[str]) -> str | None:
    """Gives the model the config that `blockscale quantize` writes. Returns ModelOpt's second one."""
    scheme, layout, nvfp4 = SCHEMES[format][dialect], FORMATS[format], format == "nvfp4"
    if dialect == "gpt-oss":
        model.config.quantization_config = {"quant_method": scheme, "modules_to_not_convert": ignored}
        return None
    text = None
    weights = {"dynamic": False, "num_bits": 8 // layout.per_byte, "type": "float", "group_size": layout.block}
    group: dict[str, Any] = {"targets": ["Linear"], "weights": weights}
    config: dict[str, Any] = {"quant_method": dialect, "config_groups": {"group_0": group}, "ignore": ignored}
    if dialect == "modelopt":
        producer = {"producer": {"name": "blockscale", "version": VERSION}}
        algorithm = {"quant_algo": scheme, "group_size": layout.block}
        config.update(producer | algorithm)
        section = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": ignored}
        text = json.dumps(producer | {"quantization": section}, indent=2) + "\n"
    else:
        weights["strategy"] = "tensor_group" if nvfp4 else "group"
        weights.update(symmetric=True, scale_dtype="torch.float8_e4m3fn" if nvfp4 else "torch.uint8")
        group["format"] = scheme
        config.update(format=scheme, quantization_status="compressed")
    model.config.quantization_config = config
    return text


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
