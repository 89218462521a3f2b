"""A GPU packs and unpacks whatever the host does."""

import blockscale
import pytest
import torch
from blockscale import _sources

pytestmark = pytest.mark.gpu


def sources(kind):
    torch.manual_seed(0)
    if kind == "fp8":
        return blockscale.Quantized("fp8", torch.randn(192, 256).to(torch.float8_e4m3fn), torch.rand(2, 2) + 0.5)
    format, _, form = kind.partition("/")
    weight = blockscale.quantize(torch.randn(384 if form == "strided" else 192, 256), format, tiled=form == "tiled")
    return weight.to("cuda").part(slice(1, None, 2)) if form == "strided" else weight


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4/tiled", "mxfp4/strided", "mxfp8", "mxfp8_e5m2", "fp8"])
def test_both_give_the_same_bytes_and_take_them_back(kind, monkeypatch):
    weight, bias = sources(kind), torch.randn(192).bfloat16()
    layer = blockscale.QuantLinear.from_weights(weight.to("cuda"), bias.cuda())
    got, got_bias = layer.to(torch.float16).get_weights()
    assert torch.equal(
        blockscale.dequantize(got, torch.float32), blockscale.dequantize(weight.to("cpu"), torch.float32)
    )
    assert torch.equal(got_bias, bias)

    def without_room(device, *arguments, fetch=_sources._fetch):
        if device.type == "cuda":
            raise torch.OutOfMemoryError
        return fetch(device, *arguments)

    before = layer.packed.clone()
    monkeypatch.setattr(_sources, "_fetch", without_room)
    layer.set_weights(weight, bias)
    assert torch.equal(layer.packed, before)
