"""Files with ModelOpt's names whose nibbles may be swapped and whose scales may be tiled."""

import json

import pytest
import torch
from command import blockscale, read_tensors, refusal, write_model
from safetensors.torch import load_file, save_file

NAME = "blocks.0.attn.qkv"


@pytest.fixture
def linear(tmp_path):
    """A layer's tensors in the usual order, and its values."""

    def make(rows, format="nvfp4"):
        source = write_model(tmp_path / "plain", {f"{NAME}.weight": torch.randn(rows, 128)})
        blockscale("quantize", source, tmp_path / "usual", "--format", format, "--dialect", "modelopt")
        blockscale("dequantize", tmp_path / "usual", tmp_path / "values", "--dtype=f32")
        return read_tensors(tmp_path / "usual"), read_tensors(tmp_path / "values")[f"{NAME}.weight"]

    return make


def tiled(tensors):
    """As cuBLAS's documentation lays out scales of 128 rows by 4 blocks."""
    scales = tensors[f"{NAME}.weight_scale"]
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tensors | {f"{NAME}.weight_scale": tiles.reshape(padded.shape).view(scales.dtype)}


def swapped(tensors):
    codes = tensors[f"{NAME}.weight"]
    return tensors | {f"{NAME}.weight": codes << 4 | codes >> 4} if codes.dtype == torch.uint8 else tensors


def described(tensors, **description):
    return tensors | {f"{NAME}.comfy_quant": torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)}


def decoded(path):
    assert blockscale("verify", path, "--device=cpu")["ok"]
    blockscale("dequantize", path, path.with_name("out.safetensors"), "--dtype=f32")
    (values,) = load_file(path.with_name("out.safetensors")).values()
    return values


@pytest.mark.parametrize("rows", [128, 80])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_comfyuis_description_settles_the_layout(linear, tmp_path, rows, format):
    tensors, values = linear(rows, format)
    save_file(described(swapped(tiled(tensors)), format=format), tmp_path / "comfy.safetensors")
    assert torch.equal(decoded(tmp_path / "comfy.safetensors"), values)


@pytest.mark.parametrize("description", [{"format": "mxfp8"}, {"format": "nvfp4", "convrot": True}])
def test_a_description_that_is_not_understood(linear, tmp_path, description):
    save_file(described(linear(128)[0], **description), tmp_path / "comfy.safetensors")
    assert f"'{[*description][-1]}' is " in refusal("dequantize", tmp_path / "comfy.safetensors", tmp_path / "out")


def test_a_shape_that_only_tiled_scales_have(linear, tmp_path):
    tensors, values = linear(80)
    save_file(tiled(tensors), tmp_path / "flux.safetensors", {"quantization_config": '{"quant_algo": "NVFP4"}'})
    assert torch.equal(decoded(tmp_path / "flux.safetensors"), values)


@pytest.mark.parametrize(
    "metadata", [{"quantization_config": '{"quant_algo": "NVFP4"}'}, {"_quantization_metadata": '{"layers": {}}'}]
)
@pytest.mark.parametrize("swaps", [False, True])
def test_a_layout_that_is_left_open_is_refused_until_a_config_gives_it(linear, tmp_path, metadata, swaps):
    tensors, values = linear(128)
    (folder := tmp_path / "flux").mkdir()
    save_file(tiled(swapped(tensors) if swaps else tensors), folder / "model.safetensors", metadata)
    assert "give swap_weight_nibbles and" in refusal("dequantize", folder, tmp_path / "out")
    keys = {"quant_algo": "NVFP4", "swap_weight_nibbles": swaps, "checkpoint_weight_scale_layout": "swizzled"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": keys}))
    assert torch.equal(decoded(folder), values)
