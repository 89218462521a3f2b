"""Each kind of expert and of router, and its gradients, against its definition in float64."""

import copy
import math

import blockscale
import layers
import pytest
import torch
from blockscale import Situ, Swiglu
from layers import WIDTH, assert_close, assert_same_gradients, linear, seeded_batch, seeded_expert, seeded_experts
from torch.nn.functional import gelu, silu, softplus

# The options, and the hidden value that they make of the gate's product and up's.
KINDS = {
    "gelu_tanh": ({"activation_function": "gelu_tanh"}, lambda g, u: gelu(g, approximate="tanh") * u),
    "gelu": ({"activation_function": "gelu"}, lambda g, u: gelu(g) * u),
    "relu2": ({"activation_function": "relu2"}, lambda g, u: g.relu() ** 2 * u),
    "ungated": ({"activation_function": "relu2"}, lambda _, u: u.relu() ** 2),
    "situ": (
        {"activation_function": "situ", "situ": Situ(1.5, 2)},
        lambda g, u: 1.5 * torch.tanh(g / 1.5) * g.sigmoid() * 2 * torch.tanh(u / 2),
    ),
    "clamp_after": (
        {"swiglu": Swiglu(limit=1), "clamp_after": True},
        lambda g, u: silu(g).clamp(max=1) * u.clamp(-1, 1),
    ),
    "weights_on_input": ({"weights_on_input": True}, lambda g, u: silu(g) * u),
}


def through(expert, input, hidden):
    gate = expert.gate and linear(input, expert.gate, expert.gate_bias)
    return linear(hidden(gate, linear(input, expert.up, expert.up_bias)), expert.down, expert.down_bias)


def routed(input, ids, factors, experts, hidden, on_input=False):
    total = 0
    for slot in range(ids.shape[1]):
        factor = factors[:, slot, None].cpu().double()
        for id, expert in enumerate(experts):
            rows = through(expert, input.cpu().double() * (factor if on_input else 1), hidden)
            total = total + rows * (1 if on_input else factor) * (ids[:, slot, None].cpu() == id)
    return total


def experts_for(kind, format="nvfp4"):
    experts = seeded_experts(format, bias=kind != "weights_on_input")
    return [expert._replace(gate=None, gate_bias=None) for expert in experts] if kind == "ungated" else experts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [2, 40])
def test_values_and_gradients(target, kind, tokens):
    device, dtype = target
    torch.manual_seed(0)
    (options, hidden), experts = KINDS[kind], experts_for(kind)
    layer = blockscale.MoE.from_weights(experts, device=device, dtype=dtype, **options)
    input, ids, factors = seeded_batch(tokens, device, dtype)
    inputs = [input.requires_grad_(), factors.requires_grad_()]
    got, want = layer(input, ids, factors), routed(input, ids, factors, experts, hidden, kind == "weights_on_input")
    assert_close(got, want.detach())
    # Two tokens are for the small-batch kernel, which has no part in a gradient. At a clamp the gradient jumps, and 16
    # bits can fall on the other side.
    if tokens > 2 and (kind != "clamp_after" or dtype == torch.float32):
        assert_same_gradients(got, want, inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_and_a_state_dict_keep_the_kind(kind):
    options = KINDS[kind][0] | {"dtype": torch.float32}
    layer = blockscale.MoE.from_weights(experts_for(kind), **options)
    shape = layers.EXPERTS, layers.HIDDEN, WIDTH, kind != "weights_on_input"
    empty = blockscale.MoE(*shape, format="nvfp4", gated=kind != "ungated", **options)
    empty.load_state_dict(layer.state_dict())
    batch = seeded_batch(5, dtype=torch.float32)
    assert torch.equal(empty(*batch), layer(*batch))
    assert torch.equal(copy.deepcopy(layer)(*batch), layer(*batch))


@pytest.mark.parametrize(("format", "width"), [("nvfp4", 2 * WIDTH), ("nvfp4", 160), ("mxfp8", WIDTH), ("fp8", 64)])
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_shared_expert_with_its_own_weight_width_and_format(target, format, width, tokens):
    device, dtype = target
    torch.manual_seed(0)
    experts, shared, hidden = seeded_experts(), seeded_expert(format, width), KINDS["weights_on_input"][1]
    layer = copy.deepcopy(blockscale.MoE.from_weights(experts, shared, device=device, dtype=dtype))
    input, ids, factors = seeded_batch(tokens, device, dtype)
    inputs = [input.requires_grad_(), factors.requires_grad_(), torch.rand(tokens, device=device, requires_grad=True)]
    want = routed(input, ids, factors, experts, hidden) + inputs[2].cpu()[:, None] * through(shared, input, hidden)
    got = layer(input, ids, factors, inputs[2])
    assert_close(got, want.detach())
    assert_same_gradients(got, want, inputs)


def test_a_shared_expert_without_the_routed_ones_clamp():
    experts, shared = seeded_experts(), seeded_expert()
    options = {"swiglu": Swiglu(limit=0.5), "shared_limit": math.inf, "dtype": torch.float32}
    input, ids, factors = seeded_batch(9, dtype=torch.float32)
    want = layers.moe(input, ids, factors, experts, swiglu=options["swiglu"])
    want += through(shared, input, lambda g, u: silu(g) * u)
    assert_close(blockscale.MoE.from_weights(experts, shared, **options)(input, ids, factors), want)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gelu", {"activation_function": "situ"}, "situ_beta is 0"),
        ("gelu", {"situ": Situ(4)}, "but the function is silu"),
        ("ungated", {}, "take only relu2"),
        ("gelu", {"weights_on_input": True}, "no experts with biases"),
    ],
)
def test_options_that_do_not_go_together(kind, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        blockscale.MoE.from_weights(experts_for(kind), **options)


SCORES = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: softplus(x).sqrt()}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("group_score", ["best", "best_two"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_a_router_of_independent_choices(device, score, group_score, renormalize):
    logits, bias = torch.randn(30, 16, device=device, requires_grad=True), torch.rand(16, device=device) / 8
    choices = {"score": score, "group_score": group_score, "renormalize": renormalize, "scaling": 1.5}
    ids, weights = blockscale.route(logits, 3, choice_bias=bias, groups=4, groups_kept=2, **choices)
    scores = SCORES[score](logits.cpu().double())
    groups = (scores + bias.cpu()).view(30, 4, 4)
    ranks = groups.topk(1 if group_score == "best" else 2).values.sum(-1, keepdim=True)
    chosen = groups.where(ranks >= ranks.topk(2, dim=1).values[:, 1:], -math.inf).flatten(1).topk(3).indices
    want = scores.gather(1, chosen)
    want = 1.5 * want / (want.sum(1, keepdim=True) if renormalize else 1)
    assert torch.equal(ids.cpu().long(), chosen)
    assert_close(weights, want.detach())
    assert_same_gradients(weights, want, [logits])
