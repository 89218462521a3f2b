"""Quantizing while loading, in several calls, with the search for scales, and around experts that cannot be fused."""

import copy

import blockscale
import pytest
import torch
import transformers
from any_family import exact_model, logits, token_errors
from blockscale._transformers import quantizing
from blockscale._transformers.grouped_experts import GroupedExperts
from command import blockscale as command
from command import read_config, read_tensors
from family_sweep import assert_right, assert_saved_as_loaded
from plain_models import assert_same_tensors

AUTO = transformers.AutoModelForCausalLM


def formats_of(model):
    kinds = (blockscale.MoE, blockscale.QuantLinear)
    return {(type(module), module.format) for module in model.modules() if isinstance(module, kinds)}


def test_loading_holds_the_plain_floats_of_one_group_of_layers_at_a_time(tmp_path, monkeypatch):
    exact_model("qwen3_moe").save_pretrained(tmp_path)
    pack, held = quantizing._pack, []

    def watch(model, *arguments):
        matrices = (value for name, value in model.named_parameters() if "_proj" in name and not value.is_meta)
        held.append(sum(value.numel() for value in matrices))
        pack(model, *arguments)

    monkeypatch.setattr(quantizing, "_pack", watch)
    model = blockscale.from_pretrained(tmp_path, quantize="mxfp4")
    assert max(held) == 4 * 3 * 64 * 96  # One layer's experts.
    assert not any(value.is_meta for value in model.parameters())


def test_loading_takes_the_options_of_quantize_model(plain, tmp_path):
    options = {"dialect": "modelopt", "ignore": ["model.layers.0"], "experts_only": True, "search_scales": True}
    blockscale.from_pretrained(plain("mixtral"), quantize="nvfp4", **options).save_pretrained(tmp_path / "a")
    blockscale.quantize_model(AUTO.from_pretrained(plain("mixtral")), "nvfp4", **options).save_pretrained(
        tmp_path / "b"
    )
    flags = ["--dialect=modelopt", "--ignore=model.layers.0", "--experts-only", "--search-scales"]
    command("quantize", plain("mixtral"), tmp_path / "c", "--format=nvfp4", *flags)
    tensors = read_tensors(tmp_path / "a")
    assert_same_tensors(read_tensors(tmp_path / "b"), tensors)
    assert_same_tensors(read_tensors(tmp_path / "c"), tensors)
    scales = [name for name in tensors if name.endswith("weight_scale")]
    assert scales
    assert all(".experts." in name and "layers.0." not in name for name in scales)


def test_those_options_need_a_format(plain):
    with pytest.raises(ValueError, match="ignore was given without quantize"):
        blockscale.from_pretrained(plain("llama"), ignore=["lm_head"])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_search_lowers_the_error(plain, format):
    weight = AUTO.from_pretrained(plain("llama")).model.layers[0].mlp.down_proj.weight.detach().float()

    def error(**options):
        model = blockscale.from_pretrained(plain("llama"), quantize=format, **options)
        return (
            blockscale.dequantize(model.model.layers[0].mlp.down_proj.get_weights()[0], torch.float32) - weight
        ).norm()

    assert error(search_scales=True) < error()


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_second_call_gives_the_rest_another_format(tmp_path, family, is_reloaded):
    model = exact_model(family)
    wanted, count = logits(model), model.num_parameters()
    blockscale.quantize_model(model, "mxfp4", experts_only=True)
    assert formats_of(model) == {(blockscale.MoE, "mxfp4")}
    if is_reloaded:
        model.save_pretrained(tmp_path / "experts")
        model = blockscale.from_pretrained(tmp_path / "experts")
    blockscale.quantize_model(model, "mxfp8")
    assert formats_of(model) == {(blockscale.MoE, "mxfp4"), (blockscale.QuantLinear, "mxfp8")}
    assert_right(model, wanted)
    assert model.num_parameters() == count
    model.save_pretrained(tmp_path / "both")
    assert_saved_as_loaded(AUTO, tmp_path / "both", wanted)
    assert command("verify", tmp_path / "both", "--device=cpu")["ok"]
    with pytest.raises(ValueError, match="already quantized, and has no more"):
        blockscale.quantize_model(model, "nvfp4")


def test_transformers_reads_a_dense_model_of_two_formats(tmp_path):
    model = exact_model("llama", torch.bfloat16)
    wanted = logits(model)
    blockscale.quantize_model(blockscale.quantize_model(model, "nvfp4", ignore=["*.self_attn"]), "mxfp8")
    model.save_pretrained(tmp_path)
    assert len(read_config(tmp_path)["quantization_config"]["config_groups"]) == 2
    assert token_errors(AUTO.from_pretrained(tmp_path), wanted).median() < 4e-2


def test_layers_that_share_a_global_scale_need_one_call():
    model = blockscale.quantize_model(exact_model("llama"), "nvfp4", ignore=["*.k_proj"])
    with pytest.raises(ValueError, match="k_proj must share its global scale"):
        blockscale.quantize_model(model, "nvfp4")


@pytest.mark.parametrize("family", ["llava", "qwen3_5_moe"])
def test_the_class_comes_from_the_config(tmp_path, family):
    model = blockscale.quantize_model(exact_model(family), "nvfp4")
    model.save_pretrained(tmp_path)
    assert type(blockscale.from_pretrained(tmp_path)) is type(model)


def test_experts_with_any_other_activation_stay_packed(target, tmp_path):
    device, dtype = target
    plain = exact_model("qwen3_moe", hidden_act="mish")
    blockscale.quantize_model(copy.deepcopy(plain), "nvfp4").save_pretrained(tmp_path / "saved")
    assert_saved_as_loaded(AUTO, tmp_path / "saved", logits(plain))
    ours = blockscale.from_pretrained(tmp_path / "saved", device=device, dtype=dtype).model.layers[0].mlp.experts
    assert isinstance(ours, GroupedExperts)
    assert not list(ours.parameters())
    rows, ids, weights = torch.randn(9, 64).bfloat16().float(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    got = ours(rows.to(device, dtype), ids.to(device), weights.to(device)).cpu().float()
    want = plain.model.layers[0].mlp.experts(rows, ids, weights)
    assert (got - want).norm() / want.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_model_that_was_trained_in_mxfp8_is_packed_like_any_other(family):
    model = exact_model(family)
    wanted, swapped = logits(model), blockscale.nn.swap_linears(model)
    blockscale.quantize_model(model, "mxfp8")
    assert {type(model.get_submodule(name)) for name in swapped} == {blockscale.QuantLinear, blockscale.MoE}
    assert_right(model, wanted)


@pytest.mark.parametrize("activation", ["silu", "mish"])
@pytest.mark.parametrize("key", ["lora_A.default.weight", "base_layer.lora_B.default.weight"])
def test_an_adapter_for_packed_experts_is_not_dropped(activation, key):
    """These are the keys of PEFT's `target_parameters`, which it loads in this way."""
    model = blockscale.quantize_model(exact_model("qwen3_moe", hidden_act=activation), "nvfp4")
    with pytest.raises(NotImplementedError, match=f"experts.{key} is an adapter's"):
        model.load_state_dict({f"model.layers.1.mlp.experts.{key}": torch.ones(8, 64)}, strict=False)


def test_an_adapter_is_not_packed():
    model = exact_model("llama")
    model.model.layers[0].mlp.lora_A = torch.nn.Linear(64, 32)
    with pytest.raises(NotImplementedError, match="holds an adapter"):
        blockscale.quantize_model(model, "nvfp4")
    assert not formats_of(model)


def test_transformers_is_kept_from_llama_4s_plain_experts(tmp_path):
    """In the compressed-tensors dialect it would look for each expert's own tensors, and make up those it misses."""
    blockscale.quantize_model(exact_model("llama4_text"), "nvfp4", ignore=["*.experts"]).save_pretrained(tmp_path)
    assert read_config(tmp_path)["quantization_config"]["quant_method"] == "modelopt"
