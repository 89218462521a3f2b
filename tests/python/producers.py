"""Quantizes models with the producers' own exporters, and decodes them again with their own decoders."""

import re

import modelopt.torch.quantization as mtq
import torch
import transformers
from command import read_config, read_tensors, write_model
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, dequantize
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from models import feed_forward
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def export_modelopt(source, folder, format_name, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, getattr(mtq, f"{format_name.upper()}_DEFAULT_CFG"), lambda calibrated: calibrated(tokens))
    export_hf_checkpoint(model, export_dir=folder)


def export_compressed_tensors(source, folder, format_name, _tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    scheme = f"{format_name.upper()}A16"
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)


def export_gpt_oss(source, folder, _format_name, _tokens):
    """transformers writes this dialect only on a GPU, so ModelOpt makes the codes. transformers decodes them."""
    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name).mT.contiguous()
        codes, scales = MXFP4QTensor.quantize(weight, block_size=32)
        tensors[f"{name}_blocks"] = codes._quantized_data.reshape(*weight.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.reshape(*weight.shape[:2], -1)
    folder.rmdir()
    write_model(folder, tensors, read_config(source) | {"quantization_config": {"quant_method": "mxfp4"}})


EXPORTERS = {"modelopt": export_modelopt, "compressed-tensors": export_compressed_tensors, "gpt-oss": export_gpt_oss}


def decode_modelopt(codes, scales, global_scale):
    if codes.dtype != torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if global_scale is None:
        return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, block_sizes={-1: 32})
    packed = NVFP4QTensor(shape, torch.float32, codes)
    return packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})


def decode_compressed_tensors(codes, scales, global_scale, config):
    """The steps of its decompressors, which always round the result to BF16, in F32."""
    if codes.dtype == torch.uint8:
        codes = unpack_fp4_from_uint8(codes, codes.shape[0], 2 * codes.shape[1], dtype=torch.float32)
    scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
    args = QuantizationConfig.model_validate(config).config_groups["group_0"].weights
    return dequantize(codes.float(), scales.float(), args=args, global_scale=global_scale, dtype=torch.float32)


def decode(folder, within=""):
    """The tensors whose names hold `within`, with F32 weights in place of the quantized ones."""
    config = read_config(folder)["quantization_config"]
    tensors = {name: value for name, value in read_tensors(folder).items() if within in name}
    for name in list(tensors):
        if name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            parts = tensors.pop(name), tensors.pop(f"{weight}_scales")
            tensors[weight] = convert_moe_packed_tensors(*parts, dtype=torch.float32)
        elif name.endswith("_weight_scale"):
            weight = name.removesuffix("_weight_scale")
            parts = tensors[weight].mT.contiguous(), tensors.pop(name).mT.contiguous(), tensors.pop(f"{name}_2")
            tensors[weight] = decode_modelopt(*parts).mT
        elif name.endswith(".weight_scale"):
            weight = name.removesuffix("_scale")
            parts = tensors.pop(f"{weight}_packed", tensors.get(weight)), tensors.pop(name)
            if config["quant_method"] == "modelopt":
                tensors[weight] = decode_modelopt(*parts, tensors.pop(f"{name}_2", None))
            else:
                tensors[weight] = decode_compressed_tensors(*parts, tensors.pop(f"{weight}_global_scale", None), config)
        elif name.endswith("input_scale"):
            del tensors[name]
    return tensors


def stack_experts(state, is_gpt_oss):
    """Exporters write experts one by one, and transformers holds them stacked."""
    count = len({match[1] for name in state if (match := re.match(r"experts\.(\d+)\.", name))})
    for kind, suffix in [("weight", ""), ("bias", "_bias")]:
        if f"experts.0.gate_proj.{kind}" not in state:
            continue
        gate, up, down = (
            torch.stack([state.pop(f"experts.{expert}.{part}_proj.{kind}") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        gate_up = torch.stack([gate, up], dim=2).flatten(1, 2) if is_gpt_oss else torch.cat([gate, up], dim=1)
        for name, value in [("gate_up_proj", gate_up), ("down_proj", down)]:
            state[f"experts.{name}{suffix}"] = value.mT if is_gpt_oss and kind == "weight" else value


def decoded_layer(folder, number):
    """transformers' own feed-forward module in F32, with the weights that the producer decodes."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    renames = {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj.", "router.layer.": "router."}
    state = {}
    for name, value in decode(folder, f"layers.{number}.").items():
        if match := re.search(r"\.(?:mlp|block_sparse_moe)\.(.*)", name):
            short = match[1]
            for old, new in renames.items():
                short = short.replace(old, new)
            state[short] = value.float()
    stack_experts(state, config.model_type == "gpt_oss")
    module = feed_forward(model, number).eval()
    module.load_state_dict(state, assign=True)

    @torch.no_grad()
    def forward(states):
        output = module(states.float()[None])
        return (output[0] if isinstance(output, tuple) else output)[0]

    return forward
