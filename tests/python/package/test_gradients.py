"""Gradients through frozen weights, against autograd on the float64 layers."""

import blockscale
import layers
import pytest
import torch
from layers import GPT_OSS, WIDTH, assert_same_gradients, seeded_batch, seeded_experts, seeded_weight


@pytest.mark.parametrize(("outputs", "format"), [(40, "nvfp4"), (3, "mxfp4"), (70, "mxfp8_e5m2"), (64, "fp8")])
def test_linear_and_grouped_linear(target, outputs, format):
    device, dtype = target
    weights, sizes = [seeded_weight(outputs, 64, format) for _ in range(3)], [5, 0, 9]
    input = torch.randn(16, 64).to(device, dtype).requires_grad_()
    dense = blockscale.QuantLinear.from_weights(weights[0], torch.randn(outputs), device=device, dtype=dtype)
    assert_same_gradients(dense(input.view(2, 8, 64)), layers.linear(input.view(2, 8, 64), weights[0]), [input])
    grouped = blockscale.GroupedLinear.from_weights(weights, device=device, dtype=dtype)
    got = grouped(input, torch.tensor(sizes, device=device))
    assert_same_gradients(got, layers.grouped_linear(input, sizes, weights), [input])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_moe_before_and_after_its_weights_are_replaced(target, format):
    device, dtype = target
    # The gradient jumps at a clamp, where 16 bits can fall on the other side.
    swiglu = GPT_OSS if dtype == torch.float32 else GPT_OSS._replace(limit=7)
    options = {"shared_intermediate": 2 * WIDTH, "swiglu": swiglu, "device": device, "dtype": dtype}
    layer = blockscale.MoE(layers.EXPERTS, layers.HIDDEN, WIDTH, bias=True, format=format, **options)
    for _ in range(2):
        experts, shared = seeded_experts(format), layers.seeded_expert(format, 2 * WIDTH)
        layer.set_weights(experts, shared)
        input, ids, factors = seeded_batch(40, device, dtype)
        inputs = [input.requires_grad_(), factors.requires_grad_()]
        want = layers.moe(input, ids, factors, experts, shared, swiglu)
        assert_same_gradients(layer(input, ids, factors), want, inputs)


def test_a_layer_without_outputs_gives_zeros(device):
    input = torch.ones(2, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    blockscale.QuantLinear.from_weights(seeded_weight(0, 32, "mxfp4"), device=device)(input).sum().backward()
    assert torch.equal(input.grad, torch.zeros_like(input))


@pytest.mark.gpu
def test_a_gpu_captures_the_backward_pass_and_keeps_nothing():
    experts = seeded_experts()
    layer = blockscale.MoE.from_weights(experts, device="cuda")
    dense = blockscale.QuantLinear.from_weights(seeded_weight(layers.HIDDEN, layers.HIDDEN), device="cuda")
    batch, later = seeded_batch(300, "cuda"), seeded_batch(300, "cuda")

    def gradients(input, ids, factors):
        leaves = [input.detach().requires_grad_(), factors.detach().requires_grad_()]
        return torch.autograd.grad(dense(layer(leaves[0], ids, leaves[1])), leaves, input)

    before = torch.cuda.memory_allocated()
    want = [gradient.cpu() for gradient in gradients(*later)]
    assert torch.cuda.memory_allocated() == before
    for got, wanted in zip(layers.replayed(lambda: gradients(*batch), batch, later), want, strict=True):
        assert torch.equal(got.cpu(), wanted)


def test_replacing_weights_before_the_backward_pass_is_an_error():
    layer = blockscale.QuantLinear.from_weights(seeded_weight(8, 32))
    output = layer(torch.ones(1, 32, dtype=torch.bfloat16, requires_grad=True))
    layer.set_weights(seeded_weight(8, 32))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_dequantize_says_that_it_has_no_gradient():
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="dequantize has no gradient"):
        blockscale.dequantize(blockscale.quantize(torch.ones(1, 32), "nvfp4", global_scale=scale)).sum().backward()
