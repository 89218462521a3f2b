"""Quark's and DeepSeek-V4's files, made here in their published layouts. transformers decodes DeepSeek's."""

import pytest
import torch
from command import blockscale, read_config, read_tensors, refusal, run_layer, seeded_states, write_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

QUARK_MXFP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
EXPERT = "layers.0.ffn.experts.0.w1."
ATTENTION = "layers.0.attn.wq_a."


def quark_config(weight=QUARK_MXFP4, **more):
    return {"quantization_config": {"quant_method": "quark", "global_quant_config": {"weight": weight}, **more}}


def test_quark_mxfp4(quantized, tmp_path):
    source = quantized("mixtral", "modelopt", "mxfp4")
    folder = write_model(tmp_path / "model", read_tensors(source), read_config(source) | quark_config())
    assert blockscale("inspect", folder)["dialect"] == "quark"
    assert blockscale("verify", folder)["warnings"] == []
    assert torch.equal(run_layer(folder, tmp_path, seeded_states()), run_layer(source, tmp_path, seeded_states()))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (quark_config(QUARK_MXFP4 | {"dtype": "fp8_e4m3"}), "'dtype' is \"fp8_e4m3\", but the only quark scheme"),
        (quark_config(QUARK_MXFP4 | {"group_size": 16}), "'group_size' is 16, but the only quark scheme"),
        (quark_config(algo_config=[{"name": "rotation"}]), "rotated weights are not supported"),
        ({"quantization_config": {"quant_method": "torchao"}}, "says 'quant_method' is torchao"),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp8"}, "says 'quant_method' is fp8"),
    ],
)
def test_the_rest_are_refused_by_name(damaged, config, expected):
    assert expected in refusal("inspect", damaged(config=config))


def deepseek_v4(folder, **changes):
    torch.manual_seed(0)
    tensors = {}
    for expert in (EXPERT, EXPERT.replace("w1", "w2"), EXPERT.replace("w1", "w3")):
        tensors[f"{expert}weight"] = torch.randint(-128, 128, (64, 32), dtype=torch.int8)
        tensors[f"{expert}scale"] = torch.randint(120, 130, (64, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    tensors |= {
        f"{ATTENTION}weight": torch.randn(256, 384).to(torch.float8_e4m3fn),
        f"{ATTENTION}scale": torch.arange(120, 126, dtype=torch.uint8).reshape(2, 3).view(torch.float8_e8m0fnu),
    }
    config = {"model_type": "deepseek_v4", "expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    return write_model(folder, {k: v for k, v in (tensors | changes).items() if v is not None}, config)


def test_deepseek_v4s_weights_are_read_as_transformers_reads_them(tmp_path):
    folder = deepseek_v4(tmp_path / "model")
    report = blockscale("inspect", folder)
    assert (report["dialect"], list(report["formats"])) == ("deepseek", ["mxfp4", "mxfp8"])
    assert blockscale("verify", folder)["weights"] == 4

    blockscale("dequantize", folder, tmp_path / "out", "--dtype", "f32")
    stored, got = read_tensors(folder), read_tensors(tmp_path / "out")
    assert (len(got), read_config(tmp_path / "out")) == (4, {"model_type": "deepseek_v4"})
    for module in (EXPERT, ATTENTION):
        want = Fp8Dequantize(None)._dequantize_one(stored[f"{module}weight"], stored[f"{module}scale"], torch.float32)
        assert torch.equal(got[f"{module}weight"], want)


@pytest.mark.parametrize(
    ("scale", "expected"), [(None, "is missing"), (torch.ones(2, 5).byte(), "or for each row or tile")]
)
def test_deepseek_v4_with_a_bad_scale(tmp_path, scale, expected):
    message = refusal("inspect", deepseek_v4(tmp_path / "model", **{f"{ATTENTION}scale": scale}))
    assert f"'{ATTENTION}scale'" in message
    assert expected in message
