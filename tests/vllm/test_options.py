"""What the plug-in makes of vLLM's settings, without a model."""

from types import SimpleNamespace

import pytest
import torch
from blockscale._vllm import config, experts, interfaces
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as theirs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

CASES = [
    ("silu", {}, lambda: theirs.SiluAndMul()),
    ("silu", {"swiglu_limit": 3.0}, lambda: theirs.SiluAndMulWithClamp(3.0)),
    ("gelu", {}, lambda: theirs.GeluAndMul()),
    ("gelu_tanh", {}, lambda: theirs.GeluAndMul("tanh")),
    ("swigluoai", {}, lambda: theirs.SwigluOAIAndMul()),
    ("swiglustep", {}, lambda: theirs.SwigluStepAndMul()),
    ("situ", {}, lambda: theirs.SituAndMul(4.0, 25.0)),
    ("relu2_no_mul", {}, lambda: theirs.ReLUSquaredActivation()),
]


def layer_with(activation, **constants):
    situ = SimpleNamespace(activation_situ_beta=4.0, activation_situ_linear_beta=25.0)
    constants = dict.fromkeys(["swiglu_limit", "swiglu_alpha", "swiglu_beta"]) | constants
    return SimpleNamespace(activation=MoEActivation(activation), moe_config=situ, layer_name="mlp", **constants)


@pytest.mark.parametrize(("name", "constants", "make"), CASES)
def test_each_activation_is_vllms_own(name, constants, make):
    gate, up = 6 * torch.randn(2, 50, 64, generator=torch.Generator().manual_seed(0))
    ours = experts._function_of(layer_with(name, **constants))
    joined = torch.stack([gate, up], -1 if name == "swigluoai" else -2).flatten(-2) if ours.gated else gate
    with set_current_vllm_config(VllmConfig()):
        want = make().forward_native(joined)
    torch.testing.assert_close(ours.apply([gate, up][: 1 + ours.gated]), want, rtol=1e-4, atol=1e-4)


def test_an_activation_that_we_lack_is_named():
    with pytest.raises(NotImplementedError, match="mlp has the activation silu_no_mul"):
        experts._function_of(layer_with("silu_no_mul"))


def options_for(format, own, **section):
    quantization = config.BlockscaleConfig.from_config({"quant_method": "modelopt", "group_size": 16, **section})
    with set_current_vllm_config(VllmConfig(additional_config={"blockscale": own})):
        return quantization._options_for(format)


def test_a_mode_of_activations_goes_to_the_layers_that_it_suits():
    layers = {"a": {"quant_algo": "NVFP4", "group_size": 16}, "b": {"quant_algo": "MXFP8"}, "c": {"quant_algo": "FP8"}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert options_for("nvfp4", {"activations": "nvfp4"}, **mixed).activations == "nvfp4"
    assert options_for("mxfp8", {"activations": "nvfp4"}, **mixed).activations is None
    for mode in ("fp8", "int8"):
        assert options_for("nvfp4", {"activations": mode}, **mixed).activations == mode
        assert options_for("mxfp8", {"activations": mode}, **mixed).activations is None
    with pytest.raises(ValueError, match="'mxfp4', which needs mxfp4 weights, but these are nvfp4"):
        options_for("nvfp4", {"activations": "mxfp4"}, **mixed)
    with pytest.raises(ValueError, match="activations is 'int4', but must be one of"):
        options_for("nvfp4", {"activations": "int4"}, quant_algo="NVFP4")
    with pytest.raises(ValueError, match="takes only"):
        options_for("nvfp4", {"activation": "nvfp4"}, quant_algo="NVFP4")


def test_a_missing_interface_is_named():
    with pytest.raises(NotImplementedError, match="SimpleNamespace has no is_layer_excluded"):
        interfaces.require(SimpleNamespace(), interfaces.OF_MODELOPT)
