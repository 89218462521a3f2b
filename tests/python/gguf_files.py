"""GGUF files written by the gguf package, with the codes and scales of a safetensors model."""

import re

import gguf
import numpy as np
import oracle
import torch
from command import read_config, read_tensors

Type = gguf.GGMLQuantizationType
Part = gguf.MODEL_TENSOR
Arch = gguf.MODEL_ARCH
ARCHITECTURES = {
    "gpt_oss": Arch.GPT_OSS,
    "qwen3_moe": Arch.QWEN3MOE,
    "mixtral": Arch.LLAMA,
    "deepseek_v3": Arch.DEEPSEEK2,
    "granitemoe": Arch.GRANITE_MOE,
    "llama": Arch.LLAMA,
}
MODULES = {
    r"gate|router|router\.layer": Part.FFN_GATE_INP,
    r"experts\.\d+\.(gate_proj|w1)": Part.FFN_GATE_EXP,
    r"experts\.\d+\.(up_proj|w3)": Part.FFN_UP_EXP,
    r"experts\.\d+\.(down_proj|w2)": Part.FFN_DOWN_EXP,
    r"shared_experts\.gate_proj": Part.FFN_GATE_SHEXP,
    r"shared_experts\.up_proj": Part.FFN_UP_SHEXP,
    r"shared_experts\.down_proj": Part.FFN_DOWN_SHEXP,
    "gate_proj": Part.FFN_GATE,
    "up_proj": Part.FFN_UP,
    "down_proj": Part.FFN_DOWN,
}


def records(codes, scales):
    """Row-major packed codes and their scale bytes, as GGUF's rows and its type."""
    elements, rows = oracle.unpack_fp4(codes), len(codes)
    is_nvfp4 = elements.shape[1] == 16 * scales.shape[1]
    halves = elements.reshape(*scales.shape, 2, -1)
    packed = halves[..., 0, :] | halves[..., 1, :] << 4
    count = scales.shape[1] // (4 if is_nvfp4 else 1)
    parts = [part.reshape(rows, count, -1) for part in (scales, packed)]
    return np.concatenate(parts, -1).reshape(rows, -1), Type.NVFP4 if is_nvfp4 else Type.MXFP4


def layer_tensors(folder, number):
    """Name to (array, type) for one feed-forward layer of a model in ModelOpt's dialect."""
    source, stacks = read_tensors(folder), {}
    for name in sorted(source, key=lambda name: (len(name), name)):  # Expert 10 comes after expert 9.
        if not (match := re.search(rf"layers\.{number}\.(?:mlp|block_sparse_moe)\.(.*)\.(\w+)", name)):
            continue
        module, kind = match.groups()
        part = next(part for pattern, part in MODULES.items() if re.fullmatch(pattern, module))
        if kind == "e_score_correction_bias":
            part, kind = Part.FFN_EXP_PROBS_B, "bias"
        if f"{name}_scale" in source:
            value = records(source[name].numpy(), source[f"{name}_scale"].view(torch.uint8).numpy())
        elif kind != "weight_scale":
            value = source[name].float().numpy(), None
        else:
            continue
        suffix = "scale" if kind == "weight_scale_2" else kind
        stacks.setdefault(f"{gguf.TENSOR_NAMES[part].format(bid=number)}.{suffix}", []).append(value)
    tensors = {f"blk.{number}.ffn_norm.weight": (np.ones(128, np.float32), None)}
    for name, values in stacks.items():
        arrays, types = zip(*values, strict=True)
        tensors[name] = np.stack(arrays) if "_exps" in name else np.atleast_1d(arrays[0]), types[0]
    return tensors


def describe(writer, config):
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_token_list(["a", "größe", "c"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    adders = {
        "num_local_experts": writer.add_expert_count,
        "n_routed_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "n_shared_experts": writer.add_expert_shared_count,
        "n_group": writer.add_expert_group_count,
        "topk_group": writer.add_expert_group_used_count,
        "routed_scaling_factor": writer.add_expert_weights_scale,
    }
    for key, add in adders.items():
        if key in config:
            add(config[key])
    if config["model_type"] == "deepseek_v3":
        writer.add_expert_weights_norm(config["norm_topk_prob"])
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def write_gguf(path, tensors, architecture="llama", add_keys=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    add_keys(writer)
    for name, (array, raw_type) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path, tensors=None, add_keys=lambda writer: None, **options):
    """Layer 1 of a model, or `tensors` under its config."""
    config = read_config(folder)

    def add_all(writer):
        describe(writer, config)
        add_keys(writer)

    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]]
    return write_gguf(path, tensors or layer_tensors(folder, 1), architecture, add_all, **options)
