"""Checkpoints that the modules' state dicts do not spell by themselves: loaded, saved and loaded again."""

import json
import pickle

import blockscale
import pytest
import torch
from command import blockscale as command
from command import read_config, read_tensors, write_model
from plain_models import TOKENS, assert_same_logits, assert_same_tensors, dequantized


def round_trip(folder, scratch):
    """Asserts that the checkpoint is saved as it came. Then changes a weight, and returns the config saved for that."""
    assert_same_logits(blockscale.from_pretrained(folder, dtype=torch.float32), dequantized(folder, scratch))
    model = blockscale.from_pretrained(folder)
    pickle.loads(pickle.dumps(model)).save_pretrained(scratch / "same", max_shard_size="100KB")
    assert_same_tensors(read_tensors(scratch / "same"), read_tensors(folder))
    assert read_config(scratch / "same") == read_config(folder)
    assert torch.equal(blockscale.from_pretrained(scratch / "same")(TOKENS).logits, model(TOKENS).logits)

    attention = model.model.layers[1].self_attn
    attention.q_proj.set_weights(*attention.k_proj.get_weights())
    model.save_pretrained(scratch / "saved")
    assert command("verify", scratch / "saved", "--device", "cpu")["faults"] == []
    assert torch.equal(blockscale.from_pretrained(scratch / "saved")(TOKENS).logits, model(TOKENS).logits)
    return read_config(scratch / "saved")


def as_torchao(source, folder, attention, rest):
    from test_torchao import QUANTIZERS, save

    state = read_tensors(source)
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[name] = QUANTIZERS[attention if "self_attn" in name else rest](state[name])
    folder.mkdir()
    save(folder / "model.safetensors", state)
    config = read_config(source) | {"quantization_config": {"quant_method": "torchao"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "attention", "rest", "algorithm"),
    [
        ("llama", "mxfp4", "mxfp4", "W4A16_MXFP4"),
        ("llama", "nvfp4", "nvfp4 with no global scale", "W4A16_NVFP4"),
        ("qwen3_moe", "mxfp8_e5m2", "nvfp4", "MIXED_PRECISION"),
    ],
)
def test_torchaos_model_is_saved_as_it_came_or_once_changed_as_modelopts(
    plain, tmp_path, family, attention, rest, algorithm
):
    folder = as_torchao(plain(family), tmp_path / "model", attention, rest)
    assert round_trip(folder, tmp_path)["quantization_config"]["quant_algo"] == algorithm


def test_deepseeks_model_is_saved_as_it_came_or_once_changed_as_modelopts(quantized, tmp_path):
    """MXFP4, but for one layer in FP8 with a scale for its tile."""
    source, tensors = quantized("qwen3_moe", "modelopt", "mxfp4"), {}
    for name, tensor in read_tensors(source).items():
        kind = torch.float8_e8m0fnu if name.endswith("weight_scale") else torch.int8
        tensors[name.replace("weight_scale", "scale")] = tensor.view(kind) if tensor.itemsize == 1 else tensor
    layer = "model.layers.0.self_attn.o_proj"
    tensors[f"{layer}.weight"] = torch.randn(128, 128, generator=torch.manual_seed(0)).to(torch.float8_e4m3fn)
    tensors[f"{layer}.scale"] = torch.tensor([[0.125]]).to(torch.float8_e8m0fnu)
    config = read_config(source) | {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    saved = round_trip(write_model(tmp_path / "model", tensors, config), tmp_path)
    assert "expert_dtype" not in saved
    assert saved["quantization_config"]["quantized_layers"][layer]["quant_algo"] == "MXFP8"


def test_quarks_model_is_saved_as_it_was(quantized, tmp_path):
    from test_other_dialects import quark_config

    source = quantized("mixtral", "modelopt", "mxfp4")
    folder = write_model(tmp_path / "model", read_tensors(source), read_config(source) | quark_config())
    assert round_trip(folder, tmp_path)["quantization_config"] == quark_config()["quantization_config"]


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_tensors_that_the_model_does_not_use_are_saved(quantized, tmp_path, dialect):
    """Scales for the KV cache, and a quantized draft layer."""
    source = quantized("mixtral", dialect)
    tensors = read_tensors(source)
    draft = {name.replace("layers.1.", "layers.2."): tensors[name].clone() for name in tensors if "layers.1." in name}
    tensors |= {f"model.layers.{layer}.self_attn.{own}_scale": torch.tensor(0.03) for layer in (0, 1) for own in "kv"}
    folder = write_model(tmp_path / "model", tensors | draft, read_config(source))
    blockscale.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors | draft)


def test_a_decoded_weight_is_saved_quantized_until_it_changes(quantized, tmp_path):
    source = quantized("llama", "modelopt", "mxfp4")
    tensors, name = read_tensors(source), "model.embed_tokens.weight"
    embedding = blockscale.quantize(tensors[name], "mxfp4")
    tensors |= {name: embedding.codes.view(torch.uint8), f"{name}_scale": embedding.scales.view(torch.uint8)}
    model = blockscale.from_pretrained(write_model(tmp_path / "model", tensors, read_config(source)))
    model.save_pretrained(tmp_path / "same")
    assert_same_tensors(read_tensors(tmp_path / "same"), tensors)
    model.model.embed_tokens.weight.data[3, 3] = 1.01
    model.save_pretrained(tmp_path / "changed")
    del tensors[f"{name}_scale"]
    assert_same_tensors(read_tensors(tmp_path / "changed"), tensors | {name: model.model.embed_tokens.weight.data})
