"""Metadata, options and tensors that could change a result are honoured or refused by name."""

import json
import shutil

import pytest
import torch
from command import (
    attempt,
    blockscale,
    read_config,
    read_tensors,
    refusal,
    relative_error,
    run_layer,
    seeded_states,
    write_model,
)
from safetensors.torch import save_file


def assert_refused(model, scratch, expected):
    for command in (["inspect", model], ["verify", model], ["dequantize", model, scratch / "out"]):
        assert expected in refusal(*command)


@pytest.mark.parametrize("key", ["_quantization_metadata", "quantization_config"])
def test_metadata_of_files_that_order_their_bytes_otherwise(plain, quantized, tmp_path, key):
    save_file(read_tensors(quantized("llama")), tmp_path / "comfy.safetensors", {key: "{}"})
    assert_refused(tmp_path / "comfy.safetensors", tmp_path, f"its metadata has '{key}'")
    # On plain floats it says nothing, and must not be handed on.
    save_file(read_tensors(plain("llama")), tmp_path / "plain.safetensors", {key: "{}"})
    blockscale("quantize", tmp_path / "plain.safetensors", tmp_path / "q.safetensors", "--format=nvfp4")
    assert blockscale("verify", tmp_path / "q.safetensors")["ok"]


@pytest.mark.parametrize(
    ("dialect", "key", "value"),
    [
        ("modelopt", "swap_weight_nibbles", True),
        ("modelopt", "checkpoint_weight_scale_layout", "swizzled"),
        ("modelopt", "has_zero_point", True),
        ("compressed-tensors", "a_new_option", 0),
        ("compressed-tensors", "sparsity_config", {"format": "sparse-24-bitmask"}),
    ],
)
def test_a_key_of_the_quantization_config(quantized, damaged, tmp_path, dialect, key, value):
    section = read_config(quantized("llama", dialect))["quantization_config"]
    model = damaged(config={"quantization_config": section | {key: value}}, family="llama", dialect=dialect)
    assert_refused(model, tmp_path, f"'{key}' is ")
    model = damaged(config={"quantization_config": section | {key: False}}, family="llama", dialect=dialect)
    assert blockscale("inspect", model)["dialect"] == dialect


@pytest.mark.parametrize(
    ("dialect", "file", "path", "value"),
    [
        ("modelopt", "hf_quant_config.json", "checkpoint_weight_scale_layout", "swizzled"),
        ("modelopt", "hf_quant_config.json", "quantization/quantized_layers/lm_head/swap_weight_nibbles", True),
        ("compressed-tensors", "config.json", "quantization_config/config_groups/group_0/weights/swap_nibbles", True),
        ("compressed-tensors", "config.json", "quantization_config/config_groups/group_0/weights/type", "int"),
        ("compressed-tensors", "config.json", "quantization_config/config_groups/group_0/format", "pack-quantized"),
    ],
)
def test_a_key_at_any_depth(quantized, tmp_path, dialect, file, path, value):
    model = shutil.copytree(quantized("llama", dialect), tmp_path / "model")
    section = document = json.loads((model / file).read_text())
    *parents, key = path.split("/")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[key] = value
    (model / file).write_text(json.dumps(document))
    assert_refused(model, tmp_path, f"'{key}' is ")


@pytest.mark.parametrize(("codes", "scales"), [("up_proj_packed", "up_proj_scale"), ("w13", "w13_scale")])
def test_codes_under_a_name_of_no_dialect(damaged, tmp_path, codes, scales):
    shapes = {codes: (4, 64, 32), scales: (4, 64, 2)}
    model = damaged({f"extra.{name}": torch.ones(shape, dtype=torch.uint8) for name, shape in shapes.items()})
    expected = f"'extra.{codes}' is U8 [4, 64, 32], and is quantized in a layout that is not supported"
    assert expected in refusal("dequantize", model, tmp_path / "out")
    result = attempt("verify", model, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["faults"]) == (1, False, [])
    assert expected in report["unchecked"][0]


def test_a_mask_is_not_taken_for_codes(damaged):
    assert blockscale("verify", damaged({"attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8)}))["ok"]


@pytest.mark.parametrize("alpha", [1.702, 0.5])
def test_gpt_osss_alpha(quantized, tmp_path, alpha):
    source, states = quantized("gpt_oss"), seeded_states(4)
    model = write_model(tmp_path / "model", read_tensors(source), read_config(source) | {"swiglu_alpha": alpha})
    blockscale("dequantize", model, tmp_path / "back", "--dtype=f32")
    plain = read_tensors(tmp_path / "back")

    def product(values, stack):
        name = f"model.layers.0.mlp.experts.{stack}"
        return values @ plain[name][2] + plain[f"{name}_bias"][2]

    both = product(states, "gate_up_proj")
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    routing = {"topk_ids": torch.full((4, 1), 2), "topk_weights": torch.ones(4, 1)}
    want = product(gate * (alpha * gate).sigmoid() * (up + 1), "down_proj")
    assert relative_error(run_layer(model, tmp_path, states, **routing), want) < 1e-5


@pytest.mark.parametrize("option", [{"swiglu_beta": 1.0}, {"expert_swiglu_limit_list": [0, 7]}, {"swiglu_alpha": 1.5}])
@pytest.mark.parametrize("is_nested", [False, True])
def test_another_familys_option_of_the_activation(damaged, option, is_nested):
    assert f"'{min(option)}' is " in refusal("run", damaged(config={"text_config": option} if is_nested else option))
