"""Checkpoints that the modules' state dicts do not spell by themselves: loaded, saved and loaded again."""

import json

import blockscale
import pytest
import torch
from command import blockscale as command
from command import read_config, read_tensors, same_bytes, write_model
from plain_models import TOKENS, assert_same_logits, dequantized


def round_trip(folder, scratch):
    """Returns the config that was saved."""
    model = blockscale.from_pretrained(folder, dtype=torch.float32)
    assert_same_logits(model, dequantized(folder, scratch))
    model.save_pretrained(scratch / "saved")
    assert command("verify", scratch / "saved", "--device", "cpu")["warnings"] == []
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


@pytest.mark.filterwarnings("ignore:.*will not be saved")
@pytest.mark.parametrize(
    ("family", "attention", "rest", "algorithm"),
    [
        ("llama", "mxfp4", "mxfp4", "W4A16_MXFP4"),
        ("llama", "nvfp4", "nvfp4 with no global scale", "W4A16_NVFP4"),
        ("qwen3_moe", "mxfp8_e5m2", "nvfp4", "MIXED_PRECISION"),
    ],
)
def test_torchaos_model_is_saved_as_modelopts(plain, tmp_path, family, attention, rest, algorithm):
    folder = as_torchao(plain(family), tmp_path / "model", attention, rest)
    assert round_trip(folder, tmp_path)["quantization_config"]["quant_algo"] == algorithm


def test_deepseeks_model_is_saved_as_modelopts(quantized, tmp_path):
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


@pytest.mark.filterwarnings("error:.*will not be saved")
@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_tensors_that_the_model_does_not_use_are_saved_or_named(quantized, tmp_path, monkeypatch, dialect):
    """Scales for the KV cache, and a quantized draft layer."""
    source = quantized("mixtral", dialect)
    tensors = read_tensors(source)
    draft = {name.replace("layers.1.", "layers.2."): tensors[name].clone() for name in tensors if "layers.1." in name}
    tensors |= {f"model.layers.{layer}.self_attn.{own}_scale": torch.tensor(0.03) for layer in (0, 1) for own in "kv"}
    folder = write_model(tmp_path / "model", tensors | draft, read_config(source))

    def assert_saves(want):
        blockscale.from_pretrained(folder).save_pretrained(tmp_path / "saved")
        got = read_tensors(tmp_path / "saved")
        assert got.keys() == want.keys()
        assert all(same_bytes(got[name], want[name]) for name in want)

    assert_saves(tensors | draft)
    monkeypatch.setattr("blockscale._transformers.leftovers.MAX_KEPT_BYTES", 1000)
    with pytest.warns(UserWarning, match=rf"model\.layers\.2\..* and {len(draft) - 1} more tensors"):
        assert_saves(tensors)
