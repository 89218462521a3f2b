"""Files that torchao's own code quantized and flattened, against its own decoding."""

import json

import pytest
import torch
from command import (
    blockscale,
    read_config,
    read_tensors,
    refusal,
    run_layer,
    seeded_states,
)
from safetensors import safe_open
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict


def nvfp4(weight, **options):
    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, act_per_tensor_scale=scale, **options)


QUANTIZERS = {
    "nvfp4": nvfp4,
    "nvfp4 with no global scale": NVFP4Tensor.to_nvfp4,
    "mxfp4": lambda weight, **options: MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, **options),
    "mxfp8": lambda weight, **options: MXTensor.to_mx(weight, torch.float8_e4m3fn, **options),
    "mxfp8_e5m2": lambda weight, **options: MXTensor.to_mx(weight, torch.float8_e5m2, **options),
}


def save(path, state, without=None):
    tensors, metadata = flatten_tensor_state_dict(state)
    tensors.pop(without, None)
    metadata.pop(without, None)
    save_file(tensors, path, metadata=metadata)
    return path


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("format_name", QUANTIZERS)
def test_dequantize_agrees_with_torchao(tmp_path, format_name, tiled):
    spread = 2.0 ** (torch.arange(160) // 16 % 5)
    weights = {"a.weight": seeded_states(200, 160) * spread, "b.weight": seeded_states(32, 256)}
    state = {name: QUANTIZERS[format_name](value, is_swizzled_scales=tiled) for name, value in weights.items()}
    path = save(tmp_path / "in.safetensors", state | {"a.bias": torch.ones(200)})
    report = blockscale("inspect", path)
    assert (report["dialect"], list(report["formats"])) == ("torchao", [format_name.split()[0]])
    assert blockscale("verify", path)["warnings"] == []

    blockscale("dequantize", path, tmp_path / "out", "--dtype", "f32")
    got = read_tensors(tmp_path / "out")
    assert got.keys() == {"a.weight", "a.bias", "b.weight"}
    for name, value in state.items():
        # torchao rounds the product of NVFP4's two scales before it meets the element.
        torch.testing.assert_close(got[name], value.dequantize(torch.float32), rtol=2**-22, atol=0)
    assert safe_open(tmp_path / "out/model.safetensors", "pt").metadata() == {"format": "pt"}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
def test_a_layer_gives_the_bits_of_its_twin_in_another_dialect(plain, tmp_path, family):
    """granitemoe's experts are stacked. Values that MXFP4 holds are the same in every dialect."""
    state = read_tensors(plain(family))
    names = [name for name in state if name.endswith(("_proj.weight", "_linear.weight"))]
    state |= {name: QUANTIZERS["mxfp4"](state[name], is_swizzled_scales=state[name].dim() == 2) for name in names}
    (folder := tmp_path / "model").mkdir()
    save(folder / "model.safetensors", state)
    config = read_config(plain(family)) | {"quantization_config": {"quant_method": "torchao"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert 0.10 < blockscale("verify", folder, "--against", plain(family))["against"]["rel_error"] < 0.13

    blockscale("dequantize", folder, tmp_path / "floats")
    blockscale("quantize", tmp_path / "floats", tmp_path / "twin", "--format", "mxfp4")
    got, want = (run_layer(model, tmp_path, seeded_states()) for model in (folder, tmp_path / "twin"))
    assert torch.equal(got, want)


def test_a_stack_is_tiled_as_one_tall_matrix(tmp_path):
    stack = (seeded_states(192, 64) * 2.0 ** (torch.arange(192)[:, None] % 7)).reshape(2, 96, 64)
    path = save(tmp_path / "in.safetensors", {"experts.down_proj": nvfp4(stack, is_swizzled_scales=True)})
    blockscale("dequantize", path, tmp_path / "out", "--dtype", "f32")
    want = nvfp4(stack).dequantize(torch.float32)
    torch.testing.assert_close(read_tensors(tmp_path / "out")["experts.down_proj"], want, rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        *(
            (f"a._weight_{field}", f"'a._weight_{field}' is missing")
            for field in ("qdata", "scale", "per_tensor_scale")
        ),
        ("a.weight", "metadata has no description of 'a.weight'"),
    ],
)
def test_a_missing_part_is_named(tmp_path, without, expected):
    assert expected in refusal("inspect", save(tmp_path / "in", {"a.weight": nvfp4(seeded_states())}, without))


def test_fp6_is_not_taken_for_fp4(tmp_path):
    """With tiled scales, its tensors have just the shapes of FP4 that is twice as wide."""
    weight = MXTensor.to_mx(seeded_states(32, 32), "fp6_e2m3", is_swizzled_scales=True)
    message = refusal("dequantize", save(tmp_path / "in", {"a.weight": weight}), tmp_path / "out")
    assert "'a._weight_qdata' is torchao's \"MXTensor\", and none of" in message
