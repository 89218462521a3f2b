"""FP8 weights with float scales, as packed modules."""

import blockscale
import layers
import pytest
import torch
from layers import assert_close, assert_same_gradients, decode, seeded_batch, seeded_experts, seeded_weight

GRIDS = [(), (256, 1), (2, 3), (8, 12)]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("rows", [1, 300])
def test_a_linear_layer(target, grid, rows):
    device, dtype = target
    weight, bias = seeded_weight(256, 384, "fp8", grid=grid), torch.randn(256).bfloat16()
    layer = blockscale.QuantLinear.from_weights(weight, bias, device=device, dtype=dtype)
    input = torch.randn(rows, 384).to(device, dtype).requires_grad_()
    got, want = layer(input), layers.linear(input, weight, bias)
    assert_close(got, want.detach())
    assert_same_gradients(got, want, [input])
    assert torch.equal(decode(layer.get_weights()[0]), decode(weight))
    assert_close(blockscale.dequantize(weight, torch.float32), decode(weight))


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_a_state_dict_has_the_scales_as_they_came(grid):
    weight = seeded_weight(256, 384, "fp8", grid=grid)
    state = blockscale.QuantLinear.from_weights(weight).state_dict()
    assert torch.equal(state["weight_scale"], weight.scales)
    other = blockscale.QuantLinear(384, 256, False, format="fp8")
    other.load_state_dict(state)
    assert torch.equal(decode(other.get_weights()[0]), decode(weight))


def test_experts(target):
    experts, batch = seeded_experts("fp8"), seeded_batch(40, *target)
    layer = blockscale.MoE.from_weights(experts, device=target[0], dtype=target[1])
    assert_close(layer(*batch), layers.moe(*batch, experts))


@pytest.mark.gpu
def test_a_graph_replays_them():
    weight, input = seeded_weight(64, 128, "fp8"), torch.zeros(4, 128, dtype=torch.bfloat16, device="cuda")
    layer, graph = blockscale.QuantLinear.from_weights(weight, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(input)
    input.normal_()
    graph.replay()
    assert_close(output, layers.linear(input, weight))


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (torch.ones(3, 5), "must be floats: one for all of"),
        (-torch.ones(()), "finite and not negative"),
        (torch.full((64, 1), torch.nan), "finite and not negative"),
    ],
)
def test_scales_that_make_no_sense(scales, message):
    with pytest.raises(ValueError, match=message):
        blockscale.QuantLinear.from_weights(blockscale.Quantized("fp8", seeded_weight(64, 64, "fp8").codes, scales))


def test_nothing_is_quantized_to_it():
    with pytest.raises(ValueError, match="quantize to 'mxfp8'"):
        blockscale.quantize(torch.ones(1, 32), "fp8")
