"""Which modules are quantized: the command's flags, and the C functions that give a binding its rules."""

import ctypes
import json

import pytest
from command import blockscale, read_config, read_tensors, refusal
from test_formats import LIBRARY

INVALID_ARGUMENT = 1
LAYER = "model.layers.0."


def ask(function, **request):
    """The answer, or the status and its sentence."""
    library, answer = ctypes.CDLL(str(LIBRARY)), ctypes.c_char_p()
    library.blockscale_last_error.restype = ctypes.c_char_p
    status = getattr(library, f"blockscale_quantization_{function}")(json.dumps(request).encode(), ctypes.byref(answer))
    return (status, library.blockscale_last_error().decode()) if status else json.loads(answer.value)


def linear(name, inputs=64, **more):
    return {"name": LAYER + name, "kind": "linear", "inputs": [inputs]} | more


@pytest.mark.parametrize("format_name", ["nvfp4", "mxfp8"])
def test_the_two_calls_give_the_commands_config(plain, tmp_path, format_name):
    config = read_config(plain("llama"))
    modules = [
        {"name": name.removesuffix(".weight"), "kind": "linear", "inputs": [value.shape[1]]}
        for name, value in read_tensors(plain("llama")).items()
        if value.dim() == 2
    ]
    plan = ask("plan", format=format_name, config=config, modules=modules)
    for module, choice in zip(modules, plan["modules"], strict=True):
        module["format"] = None if choice["kept"] else format_name
    answer = ask("config", dialect=plan["dialect"], config=config, modules=modules)
    blockscale("quantize", plain("llama"), tmp_path, "--format", format_name)
    assert answer["quantization_config"] == read_config(tmp_path)["quantization_config"]


def test_why_a_module_is_kept_and_with_which_it_shares_a_scale():
    experts = {"name": f"{LAYER}mlp.experts", "kind": "experts", "inputs": [64, 64]}
    others = [linear("a", 40), linear("b", ignored=True), linear("c", aliases=["model.visual.0.c"]), linear("d")]
    plan = ask("plan", format="mxfp4", config={"model_type": "gpt_oss"}, modules=[experts, *others])
    assert plan["dialect"] == "gpt-oss"
    assert [choice["kept"] for choice in plan["modules"]] == [None, "block", "rule", "rule", "dialect"]
    modules = [linear("attn.q_proj"), linear("attn.forget_gate.f_a_proj"), linear("attn.o_proj"), linear("attn.x", 32)]
    groups = [choice["scale_group"] for choice in ask("plan", format="nvfp4", modules=modules)["modules"]]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3]


@pytest.mark.parametrize("module", [linear("qkv", converted=True), linear("experts", kind="experts", stacked=True)])
def test_what_the_caller_knows_of_transformers_changes_the_default(module):
    assert ask("plan", format="mxfp4", config={"model_type": "any"}, modules=[module])["dialect"] == "modelopt"


def test_stacks_of_an_unknown_layout_are_not_dequantized_one_by_one(damaged, tmp_path):
    experts, config = linear("mlp.experts", kind="experts", stacked=True, format="nvfp4"), {"model_type": "any"}
    config["quantization_config"] = ask("config", dialect="modelopt", config=config, modules=[experts])[
        "quantization_config"
    ]
    assert "in a layout that dequantize does not know" in refusal(
        "dequantize", damaged(config=config), tmp_path / "out"
    )


def test_mixed_formats():
    modules = [linear("a", format="nvfp4"), linear("b", format="fp8")]
    section = ask("config", dialect="modelopt", modules=modules)["modelopt_config"]["quantization"]
    assert [layer["quant_algo"] for layer in section["quantized_layers"].values()] == ["W4A16_NVFP4", "FP8"]
    assert "only in the modelopt dialect" in ask("config", dialect="compressed-tensors", modules=modules)[1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"format": "int4"}, "'format' is \"int4\", but must be one of nvfp4"),
        ({"dialect": "quark"}, "must be one of modelopt, compressed-tensors, gpt-oss"),
        ({"modules": 3}, "must be a list"),
        ({"modules": [linear("a", kind="conv")]}, "module 0: 'kind' is"),
        ({"modules": [linear("a", "64")]}, "must hold whole numbers"),
    ],
)
def test_a_bad_request(change, expected):
    status, sentence = ask("plan", **{"format": "nvfp4", "modules": []} | change)
    assert (status, expected in sentence) == (INVALID_ARGUMENT, True)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--experts-only"], "self_attn"),
        (["--ignore", "*.self_attn"], "self_attn"),
        (["--ignore=*.experts"], "experts"),
    ],
)
def test_modules_that_the_user_leaves_plain(plain, tmp_path, flags, kept):
    blockscale("quantize", *flags, plain("qwen3_moe"), tmp_path / "out", "--format=nvfp4")
    scales = [name for name in read_tensors(tmp_path / "out") if name.endswith("weight_scale")]
    assert scales
    assert not any(kept in name for name in scales)
    assert blockscale("verify", tmp_path / "out", "--device=cpu")["warnings"] == []


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ignore=*.atention", "matches no linear layer"),
        ("--experts-only", "leaves nothing"),
        ("--ignore=*", "leaves nothing"),
    ],
)
def test_a_choice_of_modules_that_is_a_mistake(plain, tmp_path, flag, message):
    assert message in refusal("quantize", plain("llama"), tmp_path / "out", "--format=nvfp4", flag)
    assert not (tmp_path / "out").exists()
