"""Takes a checkpoint's block-scaled layers, and leaves every other to vLLM's own config for that checkpoint."""

import os
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .._formats import choose
from .._library import TABLES
from . import interfaces
from .experts import BlockscaleMoEMethod
from .linear import BlockscaleLinearMethod
from .staging import Options, Scheme

NAME = "blockscale"
# The format of each quant_algo. vLLM could pass over the further tensors of AWQ and SVDQuant, so those are left out.
MODELOPT_FORMATS = {
    row["name"]: row["formats"][0]
    for row in TABLES["schemes"]
    if row["dialect"] == "modelopt" and row["formats"] and not row["adds_tensors"]
}
MIXED = "MIXED_PRECISION"
# The weights that each mode of quantized activations goes with.
SUITED_FORMATS = {row["name"]: row["gpu_weights"] for row in TABLES["activations"] if row["value"]}


def _asked_activations(additional: Any) -> str | None:
    """They are in `--additional-config`, which vLLM's compile cache tells apart."""
    own = additional.get(NAME, {}) if isinstance(additional, dict) else {}
    if not isinstance(own, dict) or own.keys() - {"activations"}:
        raise ValueError(f'additional_config has {NAME}: {own!r}, but takes only {{"activations": MODE}}')
    return choose({None: None} | SUITED_FORMATS, own.get("activations"), "activations")


def _stock_for_modelopt(section: dict[str, Any]) -> Any:
    algorithm = section["quant_algo"].upper()
    if algorithm != MIXED and algorithm not in MODELOPT_FORMATS:
        raise NotImplementedError(f"quant_algo is {algorithm}, but blockscale runs only NVFP4, MXFP4 and MXFP8")
    name = {MIXED: "modelopt_mixed", "MXFP8": "modelopt_mxfp8"}.get(algorithm, "modelopt_fp4")
    if name == "modelopt_fp4":  # vLLM knows only some of these, and is asked only about exclusions and the KV cache.
        section = section | {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    is_nested = "kv_cache_quant_algo" in section
    return get_quantization_config(name).from_config({"quantization": section} if is_nested else section)


@register_quantization_config(NAME)
class BlockscaleConfig(QuantizationConfig):
    def __init__(self, stock: Any, algorithm: str | None = None) -> None:
        super().__init__()
        self.stock, self._algorithm = stock, algorithm
        if algorithm is not None:
            interfaces.require(stock, interfaces.OF_MIXED_MODELOPT if algorithm == MIXED else interfaces.OF_MODELOPT)
        elif stock.get_name() == "compressed-tensors":
            interfaces.require(stock, interfaces.OF_COMPRESSED_TENSORS)

    def __getattr__(self, name: str) -> Any:
        """Such as the KV cache's scheme."""
        if name.startswith("__") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["hf_quant_config.json"]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BlockscaleConfig":
        section, method = config.get("quantization", config), config.get("quant_method")
        if section.get("quant_algo"):
            return cls(_stock_for_modelopt(section), section["quant_algo"].upper())
        if method == "compressed-tensors" and config.get("transform_config"):
            raise NotImplementedError("transform_config is set, but blockscale does not run rotated weights")
        if method in ("compressed-tensors", "mxfp4", "gpt_oss_mxfp4"):
            name = "gpt_oss_mxfp4" if method == "mxfp4" else method
            return cls(get_quantization_config(name).from_config(config))
        raise NotImplementedError(f"quant_method is {method!r}, but must be modelopt, compressed-tensors or mxfp4")

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.stock.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        return self.stock.get_cache_scale_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self.stock.get_kv_cache_dtype(prefix)

    def _format_in(self, scheme: Any) -> str | None:
        """Of one of compressed-tensors' schemes."""
        tests = {"nvfp4": self.stock._is_nvfp4_format, "mxfp4": self.stock._is_mxfp4, "mxfp8": self.stock._is_mxfp8}
        return next((format for format, is_of in tests.items() if is_of((scheme or {}).get("weights"))), None)

    def _compressed_tensors_format(self, layer: Any, prefix: str) -> str | None:
        if isinstance(layer, RoutedExperts):
            self.stock._add_fused_moe_to_target_scheme_map()
            prefix = f"{prefix}.0.{layer.ckpt_down_proj_name}"
        return self._format_in(self.stock.get_scheme_dict(layer, prefix))

    def _formats(self) -> set[str | None]:
        """Of all the checkpoint's layers."""
        if self._algorithm == MIXED:
            return {MODELOPT_FORMATS.get(one["quant_algo"].upper()) for one in self.stock.quantized_layers.values()}
        if self._algorithm is not None:
            return {MODELOPT_FORMATS[self._algorithm]}
        if self.stock.get_name() == "compressed-tensors":
            return set(map(self._format_in, self.stock.target_scheme_map.values()))
        return {"mxfp4"}

    def _options_for(self, format: str) -> Options:
        """In a mixed checkpoint, the layers that do not go with the mode keep their 16-bit activations."""
        config = get_current_vllm_config()
        mode = _asked_activations(config.additional_config)
        if mode is not None and format not in SUITED_FORMATS[mode]:
            if not self._formats() & set(SUITED_FORMATS[mode]):
                suited = " or ".join(SUITED_FORMATS[mode])
                raise ValueError(f"activations is {mode!r}, which needs {suited} weights, but these are {format}")
            mode = None
        return Options(mode, is_dummy=config.load_config.load_format == "dummy")

    def _scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if self._algorithm is not None:
            if self.stock.is_layer_excluded(prefix) or "vision_tower" in prefix or "vision_model" in prefix:
                return None
            algorithm = self.stock._resolve_quant_algo(prefix) if self._algorithm == MIXED else self._algorithm
            format, dialect = MODELOPT_FORMATS.get(algorithm), "modelopt"
        elif self.stock.get_name() == "compressed-tensors":
            format, dialect = self._compressed_tensors_format(layer, prefix), "compressed-tensors"
        else:  # vLLM gives gpt-oss's stacks ModelOpt's names.
            format, dialect = "mxfp4" if isinstance(layer, RoutedExperts) else None, "modelopt"
        return None if format is None else Scheme(format, dialect)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        self.stock.packed_modules_mapping = self.packed_modules_mapping
        scheme = self._scheme(layer, prefix) if isinstance(layer, LinearBase | RoutedExperts) else None
        if scheme is None:
            return self.stock.get_quant_method(layer, prefix)
        if envs.VLLM_BATCH_INVARIANT:  # Here, since a worker gets this config ready-made, and only vLLM's variables.
            os.environ["BLOCKSCALE_BATCH_INVARIANT"] = "1"
        if isinstance(layer, LinearBase):
            return BlockscaleLinearMethod(scheme, self._options_for(scheme.format))
        return BlockscaleMoEMethod(scheme, self._options_for(scheme.format), layer.moe_config)
