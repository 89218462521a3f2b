"""Tiny models that the producers' packages exported, against those packages' own decoding."""

import re

import producers
import pytest
import torch
import transformers
from command import (
    TOLERANCE,
    blockscale,
    read_config,
    read_tensors,
    refusal,
    relative_error,
    run_layer,
    same_bytes,
    seeded_states,
    write_model,
)
from models import FAMILIES

DIALECTS = ["modelopt", "compressed-tensors"]
FORMATS = ["nvfp4", "mxfp4", "mxfp8"]
EXPORTS = [
    *((family, dialect, "nvfp4") for family in FAMILIES for dialect in DIALECTS),
    *((family, dialect, name) for family in ("granitemoe", "llama") for dialect in DIALECTS for name in FORMATS[1:]),
    ("gpt_oss", "gpt-oss", "mxfp4"),
]


@pytest.mark.parametrize(("family", "dialect", "format_name"), EXPORTS)
def test_run_matches_the_producers_layer(exported, tmp_path, family, dialect, format_name, target):
    device, dtype = target
    folder = exported(family, dialect, format_name)
    states = seeded_states()
    got = run_layer(folder, tmp_path, states.to(dtype), "--layer", 1, device=device)
    assert relative_error(got, producers.decoded_layer(folder, 1)(states)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("flags", "number"), [([], 1), (["--layer", 0], 0)])
def test_the_default_layer_comes_after_the_dense_ones(exported, tmp_path, flags, number):
    folder = exported("deepseek_v3", "modelopt", "nvfp4")
    states = seeded_states()
    got = run_layer(folder, tmp_path, states, *flags)
    assert relative_error(got, producers.decoded_layer(folder, number)(states)) < 1e-5


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"num_experts_per_tok": 5}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("deepseek_v3", {"n_group": 2, "topk_group": 1}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v3", {"routed_scaling_factor": 0.5}),
    ],
    ids=str,
)
def test_each_option_moves_the_output_as_it_moves_transformers(exported, tmp_path, family, change):
    original = exported(family, "modelopt", "nvfp4")
    changed = write_model(tmp_path / "model", read_tensors(original), read_config(original) | change)
    states = seeded_states()
    want = producers.decoded_layer(changed, 1)(states)
    assert relative_error(producers.decoded_layer(original, 1)(states), want) > 1e-2
    assert relative_error(run_layer(changed, tmp_path, states, "--layer", 1), want) < 1e-5


def test_gate_and_up_keep_their_own_global_scales(exported, tmp_path):
    original = exported("mixtral", "modelopt", "nvfp4")
    tensors = read_tensors(original)
    for name in tensors:
        if name.endswith("w3.weight_scale_2"):
            tensors[name] *= 3.3
    changed = write_model(tmp_path / "model", tensors, read_config(original))
    states = seeded_states()
    assert relative_error(run_layer(changed, tmp_path, states), producers.decoded_layer(changed, 0)(states)) < 1e-5


def test_the_original_gpt_oss_names_give_the_same_bits(exported, tmp_path):
    folder = exported("gpt_oss", "gpt-oss", "mxfp4")
    theirs = read_tensors(folder)
    names = {"gate.weight": "router.weight", "gate.bias": "router.bias"}
    for old, new in [("mlp1", "experts.gate_up_proj"), ("mlp2", "experts.down_proj")]:
        names |= {f"{old}_weight.{part}": f"{new}_{part}" for part in ("blocks", "scales")} | {
            f"{old}_bias": f"{new}_bias"
        }
    tensors = {f"block.1.mlp.{old}": theirs[f"model.layers.1.mlp.{new}"] for old, new in names.items()}
    tensors["block.1.mlp.norm.scale"] = torch.ones(128)
    original = write_model(
        tmp_path / "original", tensors, {"num_experts": 6, "experts_per_token": 3, "swiglu_limit": 7.0}
    )
    states = seeded_states()
    assert torch.equal(run_layer(original, tmp_path, states), run_layer(folder, tmp_path, states, "--layer", 1))
    assert blockscale("run", original, "--device", "cpu")["ignored"] == ["block.1.mlp.norm.scale"]


def test_blocks_along_the_outputs_are_refused(exported):
    """ModelOpt does not transpose gpt-oss's stacks for the MX formats, as it does for NVFP4."""
    message = refusal("run", exported("gpt_oss", "modelopt", "mxfp4"))
    assert "'model.layers.0.mlp.experts.gate_up_proj' has its blocks along the outputs" in message


def stacked(tensors, family):
    """With any experts that are one by one joined, as transformers saves them."""
    result = {name: value for name, value in tensors.items() if not re.search(r"experts\.\d", name)}
    for prefix in {name.partition("experts.0.")[0] for name in tensors if "experts.0." in name}:
        experts = range(FAMILIES[family]["num_local_experts"])
        for kind in ("weight", "bias") if family == "gpt_oss" else ("weight",):
            gate, up, down = (
                torch.stack([tensors[f"{prefix}experts.{expert}.{part}_proj.{kind}"] for expert in experts])
                for part in ("gate", "up", "down")
            )
            if family == "granitemoe":
                stacks = {"input_linear.weight": torch.cat([gate, up], 1), "output_linear.weight": down}
            else:
                pairs = {"gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2), "down_proj": down}
                suffix = "_bias" if kind == "bias" else ""
                stacks = {f"experts.{name}{suffix}": value.transpose(1, -1) for name, value in pairs.items()}
            result |= {prefix + name: value for name, value in stacks.items()}
    return result


@pytest.mark.parametrize(("family", "dialect", "format_name"), EXPORTS)
def test_inspect_verify_and_dequantize_agree_with_the_producer(plain, exported, tmp_path, family, dialect, format_name):
    folder = exported(family, dialect, format_name)
    report = blockscale("inspect", folder)
    assert (report["family"], report["dialect"], list(report["formats"])) == (family, dialect, [format_name])
    assert [layer["cannot_run"] for layer in report["layers"]] == [None, None]

    verdict = blockscale("verify", folder, "--against", plain(family), "--device", "cpu")
    assert (verdict["warnings"], [layer["ok"] for layer in verdict["layers"]]) == ([], [True, True])

    blockscale("dequantize", folder, tmp_path / "out", "--dtype", "f32")
    ours, theirs = read_tensors(tmp_path / "out"), producers.decode(folder)
    if family in ("gpt_oss", "granitemoe"):
        theirs = stacked(theirs, family)
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        # They multiply the two scales first, and so round twice.
        torch.testing.assert_close(ours[name], value, rtol=2.5e-7, atol=0, msg=name)


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_transformers_loads_what_dequantize_writes(exported, tmp_path, family):
    folder = exported(family, "gpt-oss", "mxfp4") if family == "gpt_oss" else exported(family, "modelopt", "mxfp4")
    blockscale("dequantize", folder, tmp_path / "out")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())
    state = model.state_dict()
    for name, value in producers.decode(folder).items():
        assert torch.equal(state[name], value.bfloat16()), name


@pytest.mark.parametrize(
    ("family", "dialect", "format_name"),
    [
        *((family, dialect, "nvfp4") for family in ("deepseek_v3", "granitemoe", "llama") for dialect in DIALECTS),
        *((family, dialect, "mxfp8") for family in ("granitemoe", "llama") for dialect in DIALECTS),
        ("granitemoe", "compressed-tensors", "mxfp4"),
        ("gpt_oss", "compressed-tensors", "nvfp4"),
    ],
)
def test_quantize_writes_the_producers_bytes(exported, quantized, family, dialect, format_name):
    ours = read_tensors(quantized(family, dialect, format_name))
    theirs = read_tensors(exported(family, dialect, format_name))
    assert ours.keys() == {name for name in theirs if not name.endswith("input_scale")}
    assert [name for name in ours if not same_bytes(ours[name], theirs[name])] == []


def test_quantize_differs_from_modelopts_mxfp4_only_in_ties(plain, exported, quantized):
    """ModelOpt rounds MXFP4's ties toward zero, and we round them to even."""
    ours, theirs = quantized("llama", "modelopt", "mxfp4"), exported("llama", "modelopt", "mxfp4")
    originals, our_values, their_values = read_tensors(plain("llama")), producers.decode(ours), producers.decode(theirs)
    for name, value in originals.items():
        assert torch.equal((our_values[name] - value).abs(), (their_values[name] - value).abs()), name


@pytest.mark.parametrize("format_name", FORMATS)
def test_compressed_tensors_loads_what_quantize_writes(quantized, exported, format_name):
    tokens = torch.arange(16)[None]
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(make("llama", "compressed-tensors", format_name))(
            tokens
        ).logits
        for make in (quantized, exported)
    )
    assert torch.equal(ours, theirs)
