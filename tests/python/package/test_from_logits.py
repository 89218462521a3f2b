import blockscale
import pytest
import torch


def seeded_layer(device, dtype):
    torch.manual_seed(0)
    experts = [
        blockscale.Expert(*(blockscale.quantize(torch.randn(64, 64, device=device) / 8, "nvfp4") for _ in range(3)))
        for _ in range(9)
    ]
    return blockscale.MoE.from_weights(experts[1:], experts[0], dtype=dtype)


@pytest.mark.parametrize("shape", [(1,), (2, 3), (70,), (0,)])
def test_a_layer_from_logits_gives_the_bits_of_the_two_calls(target, shape):
    device, dtype = target
    layer, input = seeded_layer(device, dtype), torch.randn(*shape, 64, device=device, dtype=dtype)
    logits, shared = torch.randn(*shape, 8, device=device, dtype=dtype), torch.rand(shape, device=device)
    grouped = {"router": "grouped_sigmoid", "choice_bias": torch.randn(8, device=device), "groups": 4, "groups_kept": 2}
    for choices in ({}, {"router": "topk_softmax"}, grouped):
        want = layer(input, *blockscale.route(logits, 3, **choices), shared)
        assert torch.equal(layer.from_logits(input, logits, 3, shared_weights=shared, **choices), want)


def test_it_has_the_gradients_of_the_two_calls():
    layer, input = seeded_layer("cpu", torch.float32), torch.randn(5, 64)
    logits = torch.randn(5, 8, requires_grad=True)
    outputs = layer.from_logits(input, logits, 2), layer(input, *blockscale.route(logits, 2))
    got, want = (torch.autograd.grad(output.square().sum(), logits)[0] for output in outputs)
    assert torch.equal(got, want) and got.any()


def test_logits_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"logits is float32 \[5, 7\].* must have 8 values for each row"):
        seeded_layer("cpu", torch.float32).from_logits(torch.randn(5, 64), torch.randn(5, 7), 2)
