"""Quantizes a model that is already in memory."""

import fnmatch
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils.logging import tqdm

from .._formats import FORMATS, Expert, Quantized, choose
from .._modules import MoE, QuantLinear
from .._ops import quantize
from .._packed_module import PackedModule
from .experts import PART_NAMES, describe_experts, is_experts
from .saving import SCHEMES, Extras, declare, save_with
from .structure import is_read_directly

# As in the command: a module is left alone if its path holds one of the first, or its own name is one of the second.
KEPT_WORDS = ("embed", "norm", "router", "lm_head", "vision", "visual", "audio", "mtp")
KEPT_NAMES = ("gate", "shared_expert_gate", "shared", "head", "output", "score", "classifier")

# Engines multiply by these as one matrix with one global scale, so both producers give them the same one.
FUSED_NAMES = [
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]


def _recipe(dialect: str, format: str, dtype: torch.dtype) -> str:
    if dialect != "compressed-tensors":
        return "modelopt" if format == "nvfp4" else "rceil"
    if format != "nvfp4":
        return "even175"
    return "compressed_tensors_bf16" if dtype == torch.bfloat16 else "compressed_tensors"


def _largest(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, float("inf"))  # type: ignore[no-any-return]


def _quantize(weight: Tensor, format: str, dialect: str, largest: Tensor) -> Quantized:
    """`largest` is the magnitude that the global scale is chosen for."""
    recipe = _recipe(dialect, format, weight.dtype)
    scale = quantize(largest.to(weight.device).expand(32), format, recipe=recipe).global_scale
    return quantize(weight, format, recipe=recipe, global_scale=scale)


def _fused_name(name: str) -> str:
    parent, _, own = name.rpartition(".")
    return f"{parent}.{next((names[0] for names in FUSED_NAMES if own in names), own)}"


def _matches(name: str, pattern: str) -> bool:
    """The module's name, or a parent's."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _choose_modules(model: Any, block: int, with_linears: bool, ignore: Sequence[str]) -> list[str]:
    tied = getattr(model, "all_tied_weights_keys", {})
    shared = {*tied, *tied.values()}
    names = []
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            raise ValueError(f"model is already quantized: {name} is {module.format}")
        if any(word in name for word in KEPT_WORDS) or name.rpartition(".")[2] in KEPT_NAMES or ".gate." in name:
            continue
        if any(_matches(name, pattern) for pattern in ignore):
            continue
        if is_experts(module):
            shape = describe_experts(module, name)
            names += [name] * (shape.hidden % block == shape.intermediate % block == 0)
        elif with_linears and type(module) is torch.nn.Linear and f"{name}.weight" not in shared:
            names += [name] * (module.in_features % block == 0 and not is_read_directly(model, name, in_training=True))
    return names


def _check_weights(model: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """Refuses before anything has changed. Gives the largest magnitude of each group of fused linear layers."""
    largest: dict[str, Tensor] = {}
    for name in names:
        for key, weight in model.get_submodule(name).named_parameters(name):
            if weight.is_meta or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
                raise ValueError(f"{key} is {weight.dtype} on {weight.device}, which cannot be quantized")
            if not (own := _largest(weight).cpu()).isfinite():
                raise ValueError(f"{key} holds a NaN or an infinity")
            if key.endswith(".weight"):
                largest[_fused_name(name)] = torch.maximum(own, largest.get(_fused_name(name), own))
    return largest


def _quantize_experts(module: Any, name: str, format: str, **options: Any) -> MoE:
    shape = describe_experts(module, name)

    def quantized(stack: Tensor, expert: int) -> Quantized:
        weight = stack[expert].T if module.is_transposed else stack[expert]
        return _quantize(weight, format, options["dialect"], _largest(weight)).to("cpu")

    experts = []
    for id in range(shape.experts):
        gate_up, biases = quantized(module.gate_up_proj, id), []
        if shape.has_bias:
            biases = [module.gate_up_proj_bias[id, rows] for rows in (shape.gate_rows, shape.up_rows)]
            biases.append(module.down_proj_bias[id])
        down = quantized(module.down_proj, id)
        experts.append(Expert(gate_up.part(shape.gate_rows), gate_up.part(shape.up_rows), down, *biases))
    stack = module.down_proj
    return MoE.from_weights(experts, device=stack.device, dtype=stack.dtype, **shape.activation.options(), **options)


def _warning_for_experts(format: str, reads_one_by_one: bool) -> str | None:
    """What transformers 5.17 makes of experts in the compressed-tensors dialect."""
    faults = {"nvfp4": "silently drops their global scales, and so gives wrong results", "mxfp8": "refuses them"}
    fault = faults.get(format) if reads_one_by_one else "finds them missing, and fills them with noise"
    return fault and f"load these {format} experts with blockscale.from_pretrained: transformers' own loader {fault}"


@torch.no_grad()
def quantize_model(
    model: Any, format: str, dialect: str | None, ignore: Sequence[str], activations: str | None
) -> None:
    choose(SCHEMES, format, "format")
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be from transformers; see QuantLinear.from_linear"
        )
    is_gpt_oss = model.config.model_type == "gpt_oss"
    dialect = dialect or ("gpt-oss" if is_gpt_oss and format == "mxfp4" else "compressed-tensors")
    choose(SCHEMES[format], dialect, "dialect")
    if dialect == "gpt-oss" and not is_gpt_oss:
        raise ValueError(f"dialect is 'gpt-oss', but the model is {model.config.model_type}")
    block = FORMATS[format].block
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for pattern in ignore:
        if not any(_matches(name, pattern) for name, _ in model.named_modules()):
            warnings.warn(f"ignore has {pattern!r}, which matches no name in model.named_modules()", stacklevel=4)
    names = _choose_modules(model, block, dialect != "gpt-oss", ignore)
    if not names:
        raise ValueError(f"model has no nn.Linear or experts to quantize whose inputs are a multiple of {block}")
    largest = _check_weights(model, names)

    patterns = [pattern for conversion in get_model_conversion_mapping(model) for pattern in conversion.source_patterns]
    read_names = [names for names in PART_NAMES if any(f"*.{names[0]}." in pattern for pattern in patterns)]
    part_names = (read_names or PART_NAMES)[0]
    options = {"dialect": dialect, "activations": activations}
    for name in tqdm(names, desc="Quantizing"):
        module = model.get_submodule(name)
        packed: PackedModule
        if is_experts(module):
            packed = _quantize_experts(module, name, format, part_names=part_names, **options)
        else:
            weight = _quantize(module.weight, format, dialect, largest[_fused_name(name)])
            packed = QuantLinear.from_weights(weight, module.bias, dtype=module.weight.dtype, **options)
        model.set_submodule(name, packed.train(module.training))
    extras = Extras(declare(model, format, dialect))
    if dialect == "compressed-tensors" and any(isinstance(module, MoE) for module in model.modules()):
        extras.warning = _warning_for_experts(format, bool(read_names))
    save_with(model, extras)
