"""What could change a result is honoured or refused by name, and a refusal or an interrupt loses nothing."""

import blockscale
import pytest
import torch
import transformers
from blockscale._transformers import quantizing
from command import read_config, read_tensors, write_model
from models import tiny_model
from plain_models import TOKENS, assert_same_tensors
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from transformers.models.mixtral.modeling_mixtral import MixtralExperts


def packed_paths(model):
    return [
        path for path, module in model.named_modules() if isinstance(module, blockscale.QuantLinear | blockscale.MoE)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp4"},
        {"gguf_file": "model.gguf"},
        {"key_mapping": {"a": "b"}},
        {"state_dict": {}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"tp_plan": "auto"},
        {"use_kernels": True},
        {"use_safetensors": False},
        {"ignore_mismatched_sizes": True},
        {"config": transformers.MixtralConfig()},
        {"next_years_option": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_of_loading_is_refused_by_name(quantized, options):
    with pytest.raises(NotImplementedError, match=f"^{next(iter(options))} is "):
        blockscale.from_pretrained(quantized("llama"), **options)


def test_options_of_loading_are_honoured(quantized, tmp_path):
    config = transformers.AutoConfig.from_pretrained(quantized("llama"), rms_norm_eps=0.5)
    options = {"torch_dtype": torch.float16, "attn_implementation": "eager", "use_cache": False, "variant": None}
    model, report = blockscale.from_pretrained(
        quantized("llama"), config=config, output_loading_info=True, trust_remote_code=True, **options
    )
    assert (model.dtype, model.model.layers[0].mlp.up_proj.dtype) == (torch.float16, torch.float16)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert not report["missing_keys"]
    model.save_pretrained(tmp_path)
    changed = {"rms_norm_eps": 0.5, "use_cache": False, "dtype": "float16"}
    assert read_config(tmp_path) == read_config(quantized("llama")) | changed


@pytest.mark.parametrize(
    ("tensors", "config", "options", "words"),
    [
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, {"trust_remote_code": True}, "trust_remote_code is True"),
        ({}, {"transformers_weights": "other.safetensors"}, {}, "transformers_weights is 'other.safetensors'"),
        ({"model.layers.1.mlp.experts.post_norm.weight": torch.ones(128)}, {}, {}, "experts.post_norm.weight"),
        ({"model.layers.1.mlp.experts.2.act.alpha": torch.ones(1)}, {}, {}, "experts.2.act.alpha"),
    ],
)
def test_what_a_checkpoint_adds_is_refused_by_name(damaged, tensors, config, options, words):
    with pytest.raises(NotImplementedError, match=words):
        blockscale.from_pretrained(damaged(tensors, config), **options)


@pytest.mark.parametrize("options", [{"variant": "fp4"}, {"save_original_format": False}])
def test_an_option_of_saving_is_refused_by_name(quantized, tmp_path, options):
    with pytest.raises(NotImplementedError, match=f"^{next(iter(options))} is "):
        blockscale.from_pretrained(quantized("llama")).save_pretrained(tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("mlp.experts", "dropout", torch.nn.Dropout()),
        ("mlp.experts", "scale", torch.nn.Parameter(torch.ones(4))),
        ("self_attn.o_proj", "scale", torch.nn.Buffer(torch.ones(1))),
        ("self_attn.o_proj", "forward", torch.relu),
    ],
)
def test_a_module_that_holds_more_is_refused(path, name, value):
    model = tiny_model("mixtral")
    setattr(model.model.layers[1].get_submodule(path), name, value)
    with pytest.raises(NotImplementedError, match=rf"layers\.1\.{path} is a \w+ with (a )?{name}"):
        blockscale.quantize_model(model, "mxfp8")
    assert packed_paths(model) == []


def test_experts_with_a_child_that_has_values_keep_it():
    model, norm = tiny_model("mixtral"), torch.nn.RMSNorm(128)
    model.model.layers[1].mlp.experts.output_norm = norm
    assert blockscale.quantize_model(model, "mxfp8").model.layers[1].mlp.experts.output_norm is norm
    assert "model.layers.1.mlp.experts.output_norm.weight" in model.state_dict()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run, x, ids, weights: run(x, ids, weights) * 1.01, "differs from the packed layer by 0.0099"),
        (lambda run, x, ids, weights: run(x.clamp(max=100), ids, weights), "differs"),
        (lambda run, x, ids, weights: run(x, ids, weights / weights.sum(-1, keepdim=True)), "differs"),
        (lambda run, x, ids, weights: (run(x, ids, weights), ids), "returns something other"),
        (lambda run, x, ids, weights, mask: x, "fails on the packed layer's arguments"),
    ],
)
def test_the_probe_finds_experts_that_compute_something_else(quantized, monkeypatch, change, words):
    folder, forward = quantized("mixtral"), MixtralExperts.forward
    monkeypatch.setattr(MixtralExperts, "forward", lambda self, *inputs: change(forward.__get__(self), *inputs))
    for make in (
        lambda: blockscale.from_pretrained(folder),
        lambda: blockscale.quantize_model(tiny_model("mixtral"), "mxfp8"),
    ):
        with pytest.raises(NotImplementedError, match=f"MixtralExperts, whose own forward {words}"):
            make()


def test_a_modules_hooks_stay():
    model, seen = tiny_model("llama"), []
    handle = model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, *_: seen.append(type(module)))
    blockscale.quantize_model(model, "mxfp8")(TOKENS)
    handle.remove()
    model(TOKENS)
    assert seen == [blockscale.QuantLinear]


def test_experts_that_cannot_be_quantized_are_named_with_the_remedy(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=48)
    with pytest.raises(NotImplementedError, match=r"0.mlp.experts has .* block of 32.*'model.layers.\*.mlp.experts'"):
        blockscale.quantize_model(model, "mxfp4")
    blockscale.quantize_model(model, "mxfp4", ignore=["model.layers.*.mlp.experts"]).save_pretrained(tmp_path)
    assert len(packed_paths(model)) == 8
    assert torch.equal(blockscale.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("done", [0, 2])  # After two, Q and K are packed, but V, which shares their scale, is not.
def test_an_interrupted_quantize_model_is_as_it_was_or_can_be_finished(tmp_path, monkeypatch, done):
    model, replace = tiny_model("mixtral"), quantizing.replace_module

    def interrupt(*arguments):
        if len(packed_paths(model)) == done:
            raise KeyboardInterrupt
        replace(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(quantizing, "replace_module", interrupt)
        blockscale.quantize_model(model, "nvfp4")
    if done:
        with pytest.raises(NotImplementedError, match=r"was interrupted.*format='nvfp4'"):
            model.save_pretrained(tmp_path / "half")
        with pytest.raises(ValueError, match="was interrupted"):
            blockscale.quantize_model(model, "mxfp4")
    else:
        model.save_pretrained(tmp_path / "plain")
        assert "quantization_config" not in read_config(tmp_path / "plain")
    blockscale.quantize_model(model, "nvfp4").save_pretrained(tmp_path / "resumed")
    blockscale.quantize_model(tiny_model("mixtral"), "nvfp4").save_pretrained(tmp_path / "direct")
    assert_same_tensors(read_tensors(tmp_path / "resumed"), read_tensors(tmp_path / "direct"))
    assert read_config(tmp_path / "resumed") == read_config(tmp_path / "direct")


def test_an_fp8_layer_is_in_the_distributed_state_dict(quantized, tmp_path):
    tensors, layer = read_tensors(quantized("llama")), "model.layers.0.self_attn.o_proj"
    del tensors[f"{layer}.weight_scale_2"]
    tensors[f"{layer}.weight"] = torch.ones(128, 128).to(torch.float8_e4m3fn)
    tensors[f"{layer}.weight_scale"] = torch.tensor(0.5)
    mixed = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}}
    model = blockscale.from_pretrained(
        write_model(tmp_path / "model", tensors, read_config(quantized("llama")) | mixed)
    )
    assert get_model_state_dict(model).keys() == tensors.keys()
