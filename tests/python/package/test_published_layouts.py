"""Tiny checkpoints in the layouts of published ones. Their weights are exact, so the plain model is the reference."""

import re

import blockscale
import pytest
import torch
from any_family import auto_class, exact_model, logits
from command import blockscale as command
from command import read_config, read_tensors, refusal, write_model
from family_sweep import assert_right, assert_saved_as_loaded
from layers import spread

F8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}},
}


def tiles(weight, grid):
    """FP8 codes, and scales that differ between tiles and keep them exact."""
    scales = 2.0 ** torch.randint(-10, -7, grid)
    return (weight / spread(scales, weight.shape)).to(F8), scales


def nvfp4(name, weight):
    parts = blockscale.quantize(weight, "nvfp4")
    return {name: parts.codes, f"{name}_scale": parts.scales.view(F8), f"{name}_scale_2": parts.global_scale}


def float_scales(suffix, grid_of):
    def spell(name, weight):
        codes, scales = tiles(weight, grid_of(*weight.shape))
        return {name: codes, name + suffix: scales}

    return spell


def deepseek_tiles(side):
    def spell(name, weight):
        codes, scales = tiles(weight, [-(-length // side) for length in weight.shape])
        return {name: codes, name.removesuffix("weight") + "scale": scales.to(E8M0)}

    return spell


def deepseek_fp4(name, weight):
    parts = blockscale.quantize(weight, "mxfp4")
    return {name: parts.codes.view(torch.int8), name.removesuffix("weight") + "scale": parts.scales.view(E8M0)}


def minimax(name, weight):
    parts = blockscale.quantize(weight, "mxfp8")
    return {name: parts.codes.view(F8), f"{name}_scale_inv": parts.scales}


def quark_gpt_oss(name, stack):
    prefix, part = name.removesuffix("_bias").rsplit(".", 1)
    if name.endswith("_bias"):
        return {f"{prefix}.{id}.{part}.bias": bias.clone() for id, bias in enumerate(stack)}
    matrices = {f"{prefix}.{id}.{part}.weight": blockscale.quantize(one.T, "mxfp4") for id, one in enumerate(stack)}
    return {
        key + end: value for key, one in matrices.items() for end, value in (("", one.codes), ("_scale", one.scales))
    }


def compressed_stack(name, stack):
    parts = blockscale.quantize(stack, "mxfp4")
    return {f"{name}_packed": parts.codes, f"{name}_scale": parts.scales}


def deepseek(side, **more):
    section = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [side, side]}
    return {"expert_dtype": "fp4", "quantization_config": section | more}


EXPERTS, ATTENTION = r"\.experts\.\d+\.\w+\.weight$", r"layers\.\d+\.self_attn\.\w_proj\.weight$"
V4_DENSE = r"(attn\.(wq_a|wq_b|wkv|wo_b)|shared_experts\.\w+)\.weight$"
BY_TENSOR, BY_ROW = float_scales("_scale", lambda *_: ()), float_scales("_scale", lambda rows, _: (rows, 1))
BY_TILE = float_scales("_scale_inv", lambda rows, cols: (rows // 32, cols // 32))

# The family, how the weights whose names match are spelled, and what the config says.
LAYOUTS = {
    "nvidia-deepseek-v4": (
        "deepseek_v4",
        {EXPERTS: nvfp4, V4_DENSE: deepseek_tiles(128)},
        deepseek(128, quant_algo="MIXED_PRECISION", moe_quant_algo="NVFP4"),
    ),
    "deepseek-v4.1": ("deepseek_v4", {EXPERTS: deepseek_fp4, V4_DENSE: deepseek_tiles(32)}, deepseek(32)),
    "deepseek-v3": (
        "deepseek_v3",
        {r"_proj\.weight$": BY_TILE},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}},
    ),
    "minimax-m3": (
        "minimax_m3_vl",
        {EXPERTS: minimax, rf"language_model.*{ATTENTION}": minimax},
        {"quantization_config": {"quant_method": "mxfp8", "weight_block_size": [1, 32]}},
    ),
    "nvidia-mixed": (
        "nemotron_h",
        {EXPERTS: nvfp4, r"shared_experts.*weight$": BY_TENSOR},
        {"quantization_config": MIXED},
    ),
    "by-row": ("qwen3_moe", {EXPERTS: BY_ROW, ATTENTION: BY_ROW}, {"quantization_config": MIXED}),
    "quark-gpt-oss": ("gpt_oss", {r"experts\.": quark_gpt_oss}, {"quantization_config": QUARK}),
    "compressed-tensors-stacks": (
        "mistral4",
        {r"\.experts\.\w+_proj$": compressed_stack},
        {"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(tmp_path, layout):
    family, spellings, config = LAYOUTS[layout]
    plain, tensors, used = exact_model(family), {}, set()
    plain.save_pretrained(tmp_path / "plain")
    for name, tensor in read_tensors(tmp_path / "plain").items():
        pattern = next((pattern for pattern in spellings if re.search(pattern, name)), None)
        tensors |= spellings[pattern](name, tensor) if pattern else {name: tensor}
        used.add(pattern)
    assert used == {None, *spellings}
    folder = write_model(tmp_path / "model", tensors, read_config(tmp_path / "plain") | config)

    auto, wanted = auto_class(plain.config), logits(plain)
    assert_saved_as_loaded(auto, folder, wanted)
    kinds = {type(module).__name__ for module in blockscale.from_pretrained(folder).modules()}
    assert "MoE" in kinds
    assert "Fp8Linear" not in kinds
    assert command("verify", folder, "--device=cpu")["ok"]
    assert not any(layer["cannot_run"] for layer in command("inspect", folder)["layers"] if layer["kind"] == "moe")
    command("dequantize", folder, tmp_path / "back", "--dtype=f32")
    assert_right(auto.from_pretrained(tmp_path / "back"), wanted)


def with_fp8_attention(scratch, grid, section):
    plain, tensors = exact_model("llama", hidden_size=192, head_dim=96), {}
    plain.save_pretrained(scratch / "plain")
    spell = float_scales("_scale_inv" if section["quant_method"] == "fp8" else "_scale", lambda *_: grid)
    for name, tensor in read_tensors(scratch / "plain").items():
        tensors |= spell(name, tensor) if re.search(ATTENTION, name) else {name: tensor}
    config = read_config(scratch / "plain") | {"quantization_config": section}
    return write_model(scratch / "model", tensors, config), logits(plain)


def compressed_fp8(**weights):
    group = {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("grid", "section"),
    [
        ((2, 2), {"quant_method": "fp8", "weight_block_size": [96, 96]}),
        ((2, 2), compressed_fp8(strategy="block", block_structure=[96, 96])),
        ((192, 2), compressed_fp8(strategy="group", group_size=96)),
    ],
)
def test_a_declared_tile_is_never_taken_for_another(tmp_path, grid, section):
    folder, _ = with_fp8_attention(tmp_path, grid, section)
    assert "x 96 by the config" in refusal("dequantize", folder, tmp_path / "out")
    with pytest.raises(ValueError, match="x 96 by the config"):
        blockscale.from_pretrained(folder)


def test_quantizing_the_rest_of_a_model_with_fp8_tiles(tmp_path):
    folder, wanted = with_fp8_attention(tmp_path, (3, 3), {"quant_method": "fp8", "weight_block_size": [64, 64]})
    blockscale.from_pretrained(folder, quantize="nvfp4").save_pretrained(tmp_path / "both")
    assert_right(blockscale.from_pretrained(tmp_path / "both"), wanted)
    assert read_config(tmp_path / "both")["quantization_config"]["quant_method"] is None


MODELOPT_FAMILIES = ["qwen3_moe", "nemotron_h", "llama4_text", "gemma4_text", "step3p7"]
MORE_FAMILIES = """gpt_oss deepseek_v3 qwen3_5_moe_text qwen3_next glm4_moe glm_moe_dsa minimax_m2 deepseek_v32
    deepseek_v4 mistral4 laguna granitemoe qwen3_vl_moe minimax_m3_vl inkling_mm_model kimi_k25 qwen4_exp
    glm5_next"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", ["NVFP4", "FP8"])
@pytest.mark.parametrize(
    "family", [*MODELOPT_FAMILIES, *(pytest.param(name, marks=pytest.mark.full) for name in MORE_FAMILIES.split())]
)
def test_modelopts_own_export(tmp_path, family, recipe):
    """Its scales are not powers of two, so what the command decodes is the reference, and must be near the original."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    plain = exact_model(family, torch.bfloat16)
    plain.save_pretrained(tmp_path / "plain")
    auto = auto_class(plain.config)
    try:
        model = mtq.quantize(auto.from_pretrained(tmp_path / "plain"), getattr(mtq, f"{recipe}_DEFAULT_CFG"), logits)
        export_hf_checkpoint(model, export_dir=tmp_path / "model")
    except Exception as error:
        if family in MODELOPT_FAMILIES:
            raise
        pytest.skip(f"ModelOpt cannot export it: {error}")
    assert command("verify", tmp_path / "model", "--device=cpu")["ok"]
    command("dequantize", tmp_path / "model", tmp_path / "back", "--dtype=f32")
    decoded = auto.from_pretrained(tmp_path / "back", dtype=torch.float32)
    for (name, got), want in zip(decoded.named_parameters(), plain.parameters(), strict=True):
        assert (got - want).norm() <= 0.05 * want.norm(), name
    assert_right(blockscale.from_pretrained(tmp_path / "model", dtype=torch.float32), logits(decoded))
