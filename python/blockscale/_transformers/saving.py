"""What `save_pretrained` needs beside the modules' state dicts."""

import functools
import json
import os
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


def declare(model: Any, format: str, dialect: str, ignored: list[str]) -> None:
    """Gives the model the configs that `blockscale quantize` writes."""
    scheme, layout, nvfp4 = SCHEMES[format][dialect], FORMATS[format], format == "nvfp4"
    if dialect == "gpt-oss":
        model.config.quantization_config = {"quant_method": scheme, "modules_to_not_convert": ignored}
        return
    weights = {"dynamic": False, "num_bits": 8 // layout.per_byte, "type": "float", "group_size": layout.block}
    group: dict[str, Any] = {"targets": ["Linear"], "weights": weights}
    config: dict[str, Any] = {"quant_method": dialect, "config_groups": {"group_0": group}, "ignore": ignored}
    if dialect == "modelopt":
        producer = {"producer": {"name": "blockscale", "version": VERSION}}
        algorithm = {"quant_algo": scheme, "group_size": layout.block}
        config.update(producer | algorithm)
        section = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": ignored}
        save_with_modelopt_config(model, json.dumps(producer | {"quantization": section}, indent=2) + "\n")
    else:
        weights["strategy"] = "tensor_group" if nvfp4 else "group"
        weights.update(symmetric=True, scale_dtype="torch.float8_e4m3fn" if nvfp4 else "torch.uint8")
        group["format"] = scheme
        config.update(format=scheme, quantization_status="compressed")
    model.config.quantization_config = config


def _save(model: Any, text: str, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    # First, so that push_to_hub takes it along.
    if options.get("is_main_process", True):
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, MODELOPT_CONFIG_NAME).write_text(text, encoding="utf-8")
    type(model).save_pretrained(model, save_directory, *args, **options)


def save_with_modelopt_config(model: Any, text: str) -> None:
    """transformers has no hook for a second config."""
    model.save_pretrained = functools.partial(_save, model, text)


def refuse_to_save(*_: Any, **__: Any) -> None:
    raise NotImplementedError("each rank holds only its share of this model; load it without `parallel` to save it")
