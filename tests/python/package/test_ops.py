"""quantize, dequantize and route."""

import dataclasses

import blockscale
import pytest
import torch
from layers import FORMATS, assert_close, decode, odd_views


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_is_close_and_dequantize_exact(device, format):
    values = torch.randn(2, 37, 96, device=device)
    quantized = blockscale.quantize(values, format)
    assert quantized.shape == values.shape
    exact = decode(quantized)
    assert (exact - values.cpu()).norm() / exact.norm() < {"mxfp8": 0.03, "mxfp8_e5m2": 0.06}.get(format, 0.125)
    assert torch.equal(blockscale.dequantize(quantized, torch.float32).cpu(), exact.float())

    tiled = blockscale.quantize(values, format, tiled=True)
    assert torch.equal(blockscale.dequantize(tiled, torch.float32).cpu(), exact.float())


def test_a_recipe_and_a_given_global_scale_are_honoured(device):
    values = torch.full((1, 32), 500.0, device=device)
    for recipe, want in [("floor", 448), ("rceil", 512)]:
        assert blockscale.dequantize(blockscale.quantize(values, "mxfp8", recipe=recipe))[0, 0] == want
    scale = torch.tensor([0.25], device=device)
    quantized = blockscale.quantize(values * 0 + 48, "nvfp4", recipe="compressed_tensors", global_scale=scale)
    assert quantized.divides
    assert quantized.scales.view(torch.float8_e4m3fn).float().tolist() == [[2, 2]]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_views_and_pytorchs_own_types_give_the_same(device, format):
    values = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    want = blockscale.quantize(values, format)
    for view in odd_views(values):
        assert torch.equal(decode(blockscale.quantize(view, format)), decode(want))
    scale_dtype = torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu
    for codes, scales in zip(odd_views(want.codes), odd_views(want.scales), strict=True):
        typed = dataclasses.replace(want, codes=codes.view(torch.float4_e2m1fn_x2), scales=scales.view(scale_dtype))
        assert torch.equal(blockscale.dequantize(typed), blockscale.dequantize(want))
        layers = [blockscale.QuantLinear.from_weights(weight) for weight in (typed, want)]
        assert torch.equal(layers[0](values), layers[1](values))


def plain_weights(logits, ids, router, renormalize):
    scores = {"softmax_topk": logits.softmax(-1), "topk_softmax": logits.exp(), "grouped_sigmoid": logits.sigmoid()}
    chosen = scores[router].gather(-1, ids.long())
    return chosen / chosen.sum(-1, keepdim=True) if renormalize or router == "topk_softmax" else chosen


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("router", ["softmax_topk", "topk_softmax", "grouped_sigmoid"])
def test_route_and_its_gradient_match_plain_pytorch(device, router, renormalize):
    logits = torch.randn(12, 9, device=device).T.requires_grad_()
    ids, weights = blockscale.route(logits, 3, router, renormalize=renormalize, scaling=2.5)
    assert torch.equal(ids.long(), logits.topk(3).indices)
    want = 2.5 * plain_weights(logits.double(), ids, router, renormalize)
    assert_close(weights, want)
    grad = torch.randn_like(weights)
    assert_close(*(torch.autograd.grad(result, logits, grad.to(result.dtype))[0] for result in (weights, want)))


def test_route_keeps_to_the_best_groups(device):
    logits = torch.tensor([[9.0, -9, 1, 2, 0, 0]], device=device)
    bias = torch.tensor([0, 0, 0.5, 0, 0, 0], device=device, dtype=torch.bfloat16)
    ids, _ = blockscale.route(logits, 2, "grouped_sigmoid", choice_bias=bias, groups=3, groups_kept=1)
    assert ids.tolist() == [[2, 3]]


def test_no_rows_are_no_error(device):
    nothing = torch.empty(0, 64, device=device)
    assert blockscale.dequantize(blockscale.quantize(nothing, "nvfp4")).shape == (0, 64)
    assert blockscale.route(nothing, 2)[0].shape == (0, 2)


VALUES = torch.ones(2, 32)
MX = blockscale.quantize(VALUES, "mxfp4")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: blockscale.quantize(VALUES, "fp4"), "format is 'fp4'"),
        (lambda: blockscale.quantize(VALUES, "mxfp4", recipe="best"), "recipe is 'best'"),
        (lambda: blockscale.quantize(VALUES, "mxfp4", recipe="modelopt"), "recipe 'modelopt' is for nvfp4"),
        (lambda: blockscale.quantize(VALUES.double(), "mxfp4"), "input is float64"),
        (lambda: blockscale.quantize(VALUES[:, :24], "mxfp4"), r"input is float32 \[2, 24\].*multiple of 32"),
        (lambda: blockscale.quantize(VALUES[0, 0], "mxfp4"), r"input is float32 \[\]"),
        (lambda: blockscale.quantize(VALUES, "mxfp4", global_scale=torch.ones(1)), "global_scale was given"),
        (lambda: blockscale.quantize(VALUES, "nvfp4", global_scale=torch.ones(2)), "global_scale is float32"),
        (lambda: blockscale.dequantize(MX, torch.int32), "dtype is int32"),
        (lambda: blockscale.dequantize(dataclasses.replace(MX, format="nvfp4")), "scales is .* needs 2 scales"),
        (lambda: blockscale.dequantize(dataclasses.replace(MX, tiled=True)), "scales is .* 512 tiled"),
        (lambda: blockscale.dequantize(dataclasses.replace(MX, codes=VALUES)), "codes is float32"),
        (lambda: blockscale.route(VALUES, 33), "top_k is 33"),
        (lambda: blockscale.route(VALUES.long(), 2), "logits is int64"),
        (lambda: blockscale.route(VALUES, 2, "sigmoid"), "router is 'sigmoid'"),
        (lambda: blockscale.route(VALUES, 2, "grouped_sigmoid", choice_bias=torch.ones(3)), "choice_bias is"),
        (lambda: blockscale.route(VALUES, 2, "grouped_sigmoid", groups=5), "groups is 5"),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_what_is_no_tensor_is_named():
    with pytest.raises(TypeError, match="global_scale is a float"):
        blockscale.quantize(torch.ones(2, 32), "nvfp4", global_scale=1.0)
    with pytest.raises(TypeError, match="input is a list"):
        blockscale.quantize([1.0], "mxfp4")
    with pytest.raises(TypeError, match="input is a Tensor, but must be Quantized"):
        blockscale.dequantize(torch.ones(2, 32))
