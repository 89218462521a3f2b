"""What quantize and dequantize write by default, other loaders read rightly or refuse."""

import fnmatch
import json
import re

import pytest
import torch
import transformers
from command import attempt, blockscale, read_config, read_tensors, refusal, relative_error, write_model
from models import COMMON, FAMILIES, tiny_model

Auto = transformers.AutoModelForCausalLM
FORMATS = ["nvfp4", "mxfp4", "mxfp8"]
MODELOPT, TENSORS = "modelopt", "compressed-tensors"
# The default dialect for each format, and whether transformers reads it.
DEFAULTS = {
    "llama": [(TENSORS, True)] * 3,
    "qwen3_moe": [(MODELOPT, False), (TENSORS, True), (TENSORS, False)],
    "granitemoe": [(MODELOPT, False)] * 3,
    "gpt_oss": [(MODELOPT, False), ("gpt-oss", True), (MODELOPT, False)],
}


@torch.no_grad()
def logits(folder, auto=Auto, **inputs):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model(**({"input_ids": torch.arange(16)[None]} | inputs)).logits


def linears(names, inputs=64):
    return {f"{name}.weight": torch.randn(64, inputs) * (1 + at) for at, name in enumerate(names)}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("family", DEFAULTS)
def test_transformers_is_right_or_refuses(plain, tmp_path, family, format_name):
    dialect, is_read = DEFAULTS[family][FORMATS.index(format_name)]
    assert blockscale("quantize", plain(family), tmp_path / "q", "--format", format_name)["dialect"] == dialect
    assert blockscale("verify", tmp_path / "q", "--against", plain(family), "--device=cpu")["warnings"] == []
    blockscale("dequantize", tmp_path / "q", tmp_path / "back")
    before, after = read_tensors(plain(family)), read_tensors(tmp_path / "back")
    assert after.keys() == before.keys()
    assert max(relative_error(after[name], before[name]) for name in before) < 0.13
    if is_read:
        assert relative_error(logits(tmp_path / "q"), logits(tmp_path / "back")) < 0.05
    else:
        with pytest.raises((RuntimeError, ValueError)):
            Auto.from_pretrained(tmp_path / "q")


@pytest.mark.parametrize(("family", "format_name"), [("gpt_oss", "nvfp4"), ("granitemoe", "mxfp8")])
def test_a_model_that_no_dialect_keeps_safe_names_no_method(plain, tmp_path, family, format_name):
    note = blockscale("quantize", plain(family), tmp_path, "--format", format_name)["note"]
    assert "so that other loaders refuse this model" in note
    assert read_config(tmp_path)["quantization_config"]["quant_method"] is None


@pytest.mark.parametrize(
    ("family", "format_name", "dialect", "expected"),
    [
        ("llama", "mxfp8", MODELOPT, "transformers does not know the modelopt dialect"),
        ("qwen3_moe", "nvfp4", TENSORS, "drops the global scales"),
        ("granitemoe", "mxfp4", TENSORS, "only as stacks"),
        ("gpt_oss", "nvfp4", MODELOPT, "vLLM and SGLang pass over"),
        ("llama", "nvfp4", MODELOPT, None),
    ],
)
def test_a_dialect_that_is_named_is_written_with_any_warning(plain, tmp_path, family, format_name, dialect, expected):
    result = attempt("quantize", plain(family), tmp_path, "--format", format_name, "--dialect", dialect)
    assert (result.returncode, read_config(tmp_path)["quantization_config"]["quant_method"]) == (0, dialect)
    assert expected in result.stderr if expected else result.stderr == ""


def test_gpt_osss_dialect_is_for_gpt_oss_in_mxfp4(plain, tmp_path):
    flags = [tmp_path / "q", "--dialect=gpt-oss"]
    assert "but the model is llama" in refusal("quantize", plain("llama"), *flags, "--format=mxfp4")
    assert "cannot hold nvfp4" in refusal("quantize", plain("gpt_oss"), *flags, "--format=nvfp4")


def test_a_vision_language_model_with_layers_left_plain(tmp_path):
    """transformers gives every module another name in memory. The language model's down_proj has K = 80."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 128, "intermediate_size": 80},
        vision_config=sizes | {"model_type": "clip_vision_model", "intermediate_size": 64, "image_size": 32},
        image_token_index=127,
        vision_feature_layer=-1,
    )
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "plain")
    assert len(blockscale("quantize", tmp_path / "plain", tmp_path / "q", "--format=mxfp4")["skipped"]) == 1
    blockscale("dequantize", tmp_path / "q", tmp_path / "back")
    inputs = {"input_ids": torch.tensor([[127, 5, 6]]), "pixel_values": torch.randn(1, 3, 32, 32).bfloat16()}
    assert relative_error(logits(tmp_path / "q", auto, **inputs), logits(tmp_path / "back", auto, **inputs)) < 0.02


@pytest.mark.parametrize("dialect", [MODELOPT, TENSORS])
def test_the_ignore_list_follows_an_engines_renaming(tmp_path, dialect):
    prefix = "model.language_model.layers."
    quantized = [f"{prefix}{n}.mlp.{part}_proj" for n, part in [(0, "down"), (1, "up"), (11, "down")]]
    tensors = linears([*quantized, "model.visual.blocks.0.attn.qkv"]) | linears([f"{prefix}1.mlp.down_proj"], 40)
    source = write_model(tmp_path / "in", tensors, {"model_type": "any"})
    blockscale("quantize", source, tmp_path / "q", "--format=nvfp4", "--dialect", dialect)
    entries = read_config(tmp_path / "q")["quantization_config"]["ignore"]

    def is_ignored(name):
        return any(re.match(one[3:], name) if one.startswith("re:") else fnmatch.fnmatch(name, one) for one in entries)

    assert is_ignored("visual.blocks.0.attn.qkv_proj")
    assert is_ignored("language_model.model.layers.1.mlp.down_proj")
    assert not any(is_ignored(name.replace(prefix, "language_model.model.layers.")) for name in quantized)


def test_siblings_with_one_input_share_a_global_scale(tmp_path):
    groups = [
        [f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")],
        [f"self_attn.{name}_proj" for name in ("q", "k", "v", "b", "f_a", "g")],
        ["self_attn.o_proj"],
        ["attn.wq_a", "attn.wkv"],
        ["attention.self.query", "attention.self.key", "attention.self.value"],
        ["mlp.w1", "mlp.w3"],
        ["mlp.w2"],
    ]
    tensors = linears([f"layers.0.{name}" for group in groups for name in group])
    source = write_model(tmp_path / "in", tensors, {"model_type": "any"})
    blockscale("quantize", source, tmp_path / "q", "--format=nvfp4")
    saved = read_tensors(tmp_path / "q")
    scales = [{saved[f"layers.0.{name}.weight_global_scale"].item() for name in group} for group in groups]
    assert [len(own) for own in scales] == [1] * len(groups)
    assert len(set.union(*scales)) == len(groups)


def test_what_engines_keep_plain_is_left_alone(tmp_path):
    kept = ["1.eh_proj", "1.mlp.experts.0.up_proj", "0.self_attn.indexer.wk", "0.attn.compressor.wkv"]
    tensors = linears(["w", *(f"model.layers.{name}" for name in [*kept, "0.self_attn.q_proj"])])
    config = {"model_type": "any", "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    report = blockscale("quantize", write_model(tmp_path / "in", tensors, config), tmp_path / "q", "--format=mxfp4")
    assert (report["converted"], report["dialect"]) == (1, TENSORS)


def test_only_the_language_model_of_a_multimodal_one_is_quantized(tmp_path):
    tensors = linears(["model.layers.0.mlp.up_proj", "model.sam_model.blocks.0.attn.qkv", "mlp1.1"])
    source = write_model(tmp_path / "in", tensors, {"model_type": "any", "vision_config": {}})
    assert blockscale("quantize", source, tmp_path / "q", "--format=mxfp4")["converted"] == 1
    patterns = [one[3:] for one in read_config(tmp_path / "q")["quantization_config"]["ignore"] if one[:3] == "re:"]
    for name in ("model.vision_tower.sam_encoder.layers.0.attn.q_proj", "model.multi_modal_projector.linear_1"):
        assert any(re.match(pattern, name) for pattern in patterns)


@pytest.mark.parametrize("family", ["biogpt", "roberta-prelayernorm", "bert"])
def test_a_tied_head_of_any_name(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **COMMON, tie_word_embeddings=True, is_decoder=True)
    Auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "plain")
    blockscale("quantize", tmp_path / "plain", tmp_path / "q", "--format=mxfp8")
    blockscale("dequantize", tmp_path / "q", tmp_path / "back")
    assert relative_error(logits(tmp_path / "q"), logits(tmp_path / "back")) < 0.01


def test_conv1d_layers_are_not_taken_for_linear_ones(tmp_path):
    tensors = linears(["transformer.h.0.attn.c_attn"])
    gpt2, bigcode = (write_model(tmp_path / name, tensors, {"model_type": name}) for name in ("gpt2", "gpt_bigcode"))
    assert "is a Conv1D layer" in refusal("quantize", gpt2, tmp_path / "q", "--format=nvfp4")
    assert blockscale("quantize", bigcode, tmp_path / "q", "--format=nvfp4")["converted"] == 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("experts.gate_up_proj", (4, 64, 64)),
        ("moe.up_proj.weight", (4, 64, 64)),
        ("ffn.experts.mlp.v1", (256, 64)),
        ("feed_forward.up_proj", (4, 64, 64)),
    ],
)
def test_experts_that_cannot_be_taken_apart_are_refused(tmp_path, name, shape):
    tensors = linears(["layers.0.self_attn.q_proj"]) | {f"layers.0.{name}": torch.ones(shape)}
    source = write_model(tmp_path / "in", tensors, {"model_type": "any"})
    assert f"'layers.0.{name}' is F32" in refusal("quantize", source, tmp_path / "q", "--format=nvfp4")


def test_a_layers_experts_are_left_plain_together_and_named(tmp_path):
    tiny_model("qwen3_moe", moe_intermediate_size=48).save_pretrained(tmp_path / "in")
    result = attempt("quantize", tmp_path / "in", tmp_path / "q", "--format=mxfp4", "--json")
    assert "'model.layers.1.mlp.experts' is not quantized" in result.stderr
    report, experts = json.loads(result.stdout), FAMILIES["qwen3_moe"]["num_experts"] * COMMON["num_hidden_layers"]
    # Under compressed-tensors, transformers would look only for their packed tensors.
    assert (len(report["skipped"]), report["dialect"]) == (3 * experts, MODELOPT)


@pytest.mark.parametrize(("family", "is_transposed"), [("gemma4_text", False), ("llama4_text", True)])
def test_dequantize_stacks_experts_that_transformers_reads_no_other_way(tmp_path, family, is_transposed):
    shapes = {"gate": (96, 64), "up": (96, 64), "down": (64, 96)}
    name = "layers.0.experts.{}.{}_proj.weight"
    tensors = {name.format(n, part): torch.randn(shape) for n in range(11) for part, shape in shapes.items()}
    source = write_model(tmp_path / "in", tensors, {"model_type": family})
    blockscale("quantize", source, tmp_path / "q", "--format=mxfp8")
    blockscale("dequantize", tmp_path / "q", tmp_path / "back")
    gate, up, down = (torch.stack([tensors[name.format(n, part)] for n in range(11)]) for part in shapes)
    back = read_tensors(tmp_path / "back")
    for stack, want in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
        assert relative_error(back.pop(f"layers.0.experts.{stack}"), want.mT if is_transposed else want) < 0.03
    assert not back
