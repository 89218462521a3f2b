"""Seeded checkpoints of real models' shapes.

Every layer has its own weights, and attention's output is weak, so that tokens stay distinct and routing stays spread.
"""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from bench.cases import Format
from bench.data import Linears, empty_linears, fill_with_gaussians

_QWEN3_30B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "qwen3-30b": ("qwen3_moe", {"num_hidden_layers": 48, **_QWEN3_30B}),
}
# With larger gains, rounding alone moves gpt-oss's log-probabilities by a third of what its experts do.
_ATTENTION_GAIN, _DOWN_GAIN = 0.1, 0.3
_MODELOPT_NAMES = ("weight", "weight_scale", "weight_scale_2", "input_scale")

Tensors = dict[str, Tensor]


def config_of(model: str, **changes: Any) -> Any:
    family, shape = MODELS[model]
    return transformers.CONFIG_MAPPING[family](**shape | changes)


def prompts(count: int, length: int, vocabulary: int = 100_000) -> list[list[int]]:
    return [random.Random(row).choices(range(vocabulary), k=length) for row in range(count)]


def skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )


def _plain_tensor(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    deviation = 1 if "embed" in name else 0.02 if len(shape) == 1 else 1 / math.sqrt(shape[1])
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return tensor.normal_("norm" in name, deviation * (_ATTENTION_GAIN if "o_proj" in name else 1), generator=generator)


def _linears(format: Format, count: int, n: int, k: int, gain: float, generator: torch.Generator) -> Linears:
    """All the experts are drawn as one matrix, which is many times as quick."""
    one = empty_linears(format, 1, count * n, k, str(generator.device), has_bias=format == "mxfp4")
    fill_with_gaussians(one, gain, generator)
    codes, scales = one.codes.view(count, n, -1), one.scales.view(count, n, -1)
    return Linears(
        format, codes, scales, one.global_scales.expand(count), None if one.bias is None else one.bias.view(count, n)
    )


def _decoded(linears: Linears) -> Tensor:
    codes, scales = (tensor.flatten(0, 1)[None] for tensor in (linears.codes, linears.scales))
    rows = Linears(linears.format, codes, scales, linears.global_scales, None).decode(0)
    return rows.view(len(linears.codes), -1, rows.shape[-1])


def _gpt_oss_weights(config: Any, generator: torch.Generator, decode: bool) -> Tensors:
    count, hidden, width, tensors = config.num_local_experts, config.hidden_size, config.intermediate_size, {}
    for part, n, k, gain in [("gate_up", 2 * width, hidden, 1), ("down", hidden, width, _DOWN_GAIN)]:
        name, linears = f"mlp.experts.{part}_proj", _linears("mxfp4", count, n, k, gain, generator)
        assert linears.bias is not None
        tensors[f"{name}_bias"] = linears.bias.bfloat16()
        if decode:
            tensors[name] = _decoded(linears).mT
        else:
            tensors |= {f"{name}_blocks": linears.codes.view(count, n, -1, 16), f"{name}_scales": linears.scales}
    return tensors


def _qwen_weights(config: Any, generator: torch.Generator, decode: bool) -> Tensors:
    """As ModelOpt writes NVFP4: attention too, and with one global scale for the layers that engines join."""
    count, hidden, width, tensors = config.num_experts, config.hidden_size, config.moe_intermediate_size, {}
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    for owner, members, rows, k, gain in [
        ("self_attn", 1, {"q": queries, "k": keys, "v": keys}, hidden, 1),
        ("self_attn", 1, {"o": hidden}, queries, _ATTENTION_GAIN),
        ("mlp.experts.{}", count, {"gate": width, "up": width}, hidden, 1),
        ("mlp.experts.{}", count, {"down": hidden}, width, _DOWN_GAIN),
    ]:
        sizes = list(rows.values())
        linears = _linears("nvfp4", members, sum(sizes), k, gain, generator)
        if decode and members > 1:
            tensors[f"mlp.experts.{'_'.join(rows)}_proj"] = _decoded(linears)
        elif decode:
            names = [f"{owner}.{part}_proj.weight" for part in rows]
            tensors |= zip(names, linears.decode(0).split(sizes), strict=True)
        else:
            stacks = linears.codes.cpu(), linears.scales.cpu().view(torch.float8_e4m3fn), linears.global_scales.cpu()
            for index, (codes, scales, global_scale) in enumerate(zip(*stacks, strict=True)):
                for part, *values in zip(rows, codes.split(sizes), scales.split(sizes), strict=True):
                    names = [f"{owner.format(index)}.{part}_proj.{end}" for end in _MODELOPT_NAMES]
                    tensors |= zip(names, [*values, global_scale, torch.ones(())], strict=True)
    return tensors


def layer_tensors(model: Any, number: int, device: str, decode: bool) -> Tensors:
    """As the checkpoint has them, or with `decode` as transformers' own layer does."""
    generator, is_gpt_oss = torch.Generator(device).manual_seed(1 + number), model.config.model_type == "gpt_oss"
    tensors = (_gpt_oss_weights if is_gpt_oss else _qwen_weights)(model.config, generator, decode)
    for name, tensor in model.model.layers[0].state_dict().items():
        if name not in tensors and ".experts." not in name:
            tensors[name] = _plain_tensor(name, tensor.shape, generator)
    return tensors


def outer_tensors(model: Any, device: str) -> Tensors:
    generator = torch.Generator(device).manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if ".layers." not in name}
    return {name: _plain_tensor(name, shape, generator) for name, shape in shapes.items()}


def write_checkpoint(folder: Path, config: Any, device: str) -> None:
    """A folder that is already whole stays as it is."""

    def save(tensors: Tensors, prefix: str) -> None:
        own = {prefix + name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        save_file(own, folder / f"{prefix}weights.safetensors")

    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    model = skeleton(config)
    with ThreadPoolExecutor(6) as pool:
        saves = [pool.submit(save, outer_tensors(model, device), "")]
        for number in range(config.num_hidden_layers):
            saves.append(pool.submit(save, layer_tensors(model, number, device, False), f"model.layers.{number}."))
    for saved in saves:
        saved.result()
    plain = ["lm_head", *(f"model.layers.{number}.mlp.gate" for number in range(config.num_hidden_layers))]
    modelopt = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": plain}
    quantization = {"quant_method": "mxfp4"} if config.model_type == "gpt_oss" else modelopt
    document = {"architectures": [type(model).__name__], "dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | document))
