"""Activations that are quantized under a checkpoint's calibrated scales."""

import copy
import shutil

import blockscale
import layers
import pytest
import torch
from blockscale import MoE, QuantLinear
from blockscale._transformers.grouped_experts import UnfusedMoE
from command import read_tensors
from layers import HIDDEN, WIDTH, assert_close, seeded_experts, seeded_weight
from models import tiny_model
from safetensors.torch import save_file

STATIC = "nvfp4-static"


def test_a_linear_layer_quantizes_under_its_scale(device):
    weight, input = seeded_weight(64, HIDDEN), torch.randn(4, HIDDEN).bfloat16()
    scale = 2.0**-12  # Most blocks are cut off, which no scale of a row's own would do.
    layer = copy.deepcopy(QuantLinear.from_weights(weight, activations=STATIC, input_scale=scale)).to(device)
    rounded = blockscale.dequantize(blockscale.quantize(input, "nvfp4", global_scale=torch.tensor(scale)))
    want = layers.linear(input if layer.device.type == "cpu" else rounded, weight)
    assert_close(layer(input.to(device)), want)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activations": STATIC}, "input_scale is None, but activations='nvfp4-static' needs the calibrated one"),
        ({"activations": STATIC, "input_scale": 1, "hidden_scale": 0}, "hidden_scale is 0"),
        ({"activations": STATIC, "input_scale": float("nan"), "hidden_scale": 1}, "input_scale is nan"),
        ({"activations": "nvfp4", "input_scale": 1}, "only activations='nvfp4-static' takes one"),
    ],
)
def test_a_missing_or_misplaced_scale_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        MoE(2, HIDDEN, WIDTH, format="nvfp4", **options)


def test_a_state_dict_with_other_scales_is_refused():
    layer = MoE.from_weights(seeded_experts(), activations=STATIC, input_scale=0.01, hidden_scale=0.5)
    state = layer.state_dict() | {"0.up_proj.input_scale": torch.tensor(0.01)}
    layer.load_state_dict(state | {"1.down_proj.input_global_scale": torch.tensor(2.0)})
    with pytest.raises(RuntimeError, match=r"hidden_scale is 0\.25, but the module was made with 0\.5"):
        layer.load_state_dict(state | {"1.down_proj.input_scale": torch.tensor(0.25)})


def test_adapters_leave_each_product_its_scale():
    fused = MoE.from_weights(seeded_experts(), activations=STATIC, input_scale=0.25, hidden_scale=0.5)
    split = UnfusedMoE(fused)
    assert [product._spec.input_scale for product in split.products] == [0.25, 0.25, 0.5]
    assert split.fused()._spec == fused._spec


def calibrated(source, folder, name, value_of):
    """A copy of a checkpoint in which each matrix has that tensor beside it."""
    shutil.copytree(source, folder)
    tensors = read_tensors(folder)
    for prefix in [key.removesuffix("weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        tensors[prefix + name] = torch.tensor(value_of(prefix))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "dialect", "down"), [("qwen3_moe", "compressed-tensors", "down_proj"), ("mixtral", "modelopt", "w2")]
)
def test_a_model_takes_the_largest_scale_of_each_input(quantized, tmp_path, family, dialect, down):
    def scale_of(prefix):
        scale = (0.25 if down in prefix else 2.0**-6) * (2 if ".experts.1." in prefix else 1)
        return scale if dialect == "modelopt" else 1 / scale

    name = "input_scale" if dialect == "modelopt" else "input_global_scale"
    folder = calibrated(quantized(family, dialect, "nvfp4"), tmp_path / "model", name, scale_of)
    modules = list(blockscale.from_pretrained(folder, activations=STATIC).modules())
    assert {(one._spec.input_scale, one._spec.hidden_scale) for one in modules if isinstance(one, MoE)} == {
        (2**-5, 0.5)
    }
    assert 2**-6 in {one._spec.input_scale for one in modules if isinstance(one, QuantLinear)} <= {2**-6, 0.25}


def test_a_model_that_was_not_calibrated_is_refused(quantized):
    with pytest.raises(ValueError, match=r"model\.layers\.0\..* has no input_scale in the checkpoint; use 'nvfp4'"):
        blockscale.from_pretrained(quantized("mixtral", "modelopt", "nvfp4"), activations=STATIC)
    with pytest.raises(ValueError, match="quantizing calibrates no input scales"):
        blockscale.quantize_model(tiny_model("llama"), "nvfp4", activations=STATIC)
