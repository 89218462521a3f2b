"""The steps around grouped products, against autograd in float64."""

import pytest
import torch
from blockscale import MoE, Situ, Swiglu
from blockscale._activations import ExpertActivation
from blockscale._dispatch import Dispatch
from blockscale._rows import activate
from blockscale._transformers.grouped_experts import UnfusedMoE
from layers import assert_close, assert_same_gradients, seeded_batch, seeded_experts

TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


@TYPES
@pytest.mark.parametrize("alignment", [1, 32])
def test_gathering_and_combining_leave_out_dead_slots(device, dtype, alignment):
    input, ids, weights = seeded_batch(50, device, dtype)
    is_live = ((ids >= 0) & (ids < 5)).cpu()
    weights[~is_live] = torch.nan
    leaves, slots = [input.requires_grad_(), weights.requires_grad_()], Dispatch(ids, 5, alignment)
    assert slots.sizes.tolist() == [-(-(ids == id).sum().item() // alignment) * alignment for id in range(5)]
    rows = slots.gather(input)
    assert rows.any(1).sum() == is_live.sum()
    got = slots.combine(rows * (1 + slots.experts_of_rows()[:, None]), weights)
    want = input.cpu().double() * (weights.cpu().double().where(is_live, 0) * (1 + ids.cpu())).sum(1, keepdim=True)
    assert_close(got, want)
    assert_same_gradients(got, want, leaves)


def test_a_batch_may_be_empty(device):
    input, ids, weights = seeded_batch(0, device)
    slots = Dispatch(ids, 5, 32)
    rows = activate(ExpertActivation(), [slots.gather(input.requires_grad_())] * 2, slots.slots)
    slots.combine(rows, weights.requires_grad_()).sum().backward()
    assert (input.grad.shape, weights.grad.shape) == (input.shape, weights.shape)


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, arguments: torch.export.export(module, arguments).module(),
        lambda module, arguments: torch.export.export(module, arguments, strict=True).module(),
        lambda module, _: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
    ],
    ids=["export", "strict export", "compile"],
)
def test_traced_experts_pass_gradients(device, trace):
    experts = UnfusedMoE(MoE.from_weights(seeded_experts(), device=device, swiglu=Swiglu(1.702, 7.0, 1.0)))
    input, ids, weights = seeded_batch(20, device)
    traced = trace(experts, (input, ids, weights))
    leaves = [input.requires_grad_(), weights.requires_grad_()]
    got, want = (torch.autograd.grad(call(input, ids, weights).sum(), leaves) for call in (traced, experts))
    for one, other in zip(got, want, strict=True):
        assert_close(one.bfloat16(), other.double())


ACTIVATIONS = [
    ExpertActivation(),
    ExpertActivation(swiglu=Swiglu(1.702, 1.3, 1.0)),
    ExpertActivation(swiglu=Swiglu(limit=1.3), clamp_after=True),
    ExpertActivation("gelu"),
    ExpertActivation("gelu_tanh"),
    ExpertActivation("relu2", gated=False),
    ExpertActivation("situ", situ=Situ(1.5, 2.0)),
]


@pytest.mark.gpu
@TYPES
@pytest.mark.parametrize("layout", ["apart", "halves", "interleaved"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernel_activates_as_pytorch_does(activation, layout, dtype):
    if activation.situ and dtype == torch.float32:
        dtype = torch.float16  # The GPU's tanh has 11 bits.
    shapes = [(37, 48)] * (1 + activation.gated) if layout == "apart" or not activation.gated else [(37, 96)]
    products = [torch.randn(shape, device="cuda").to(dtype).requires_grad_() for shape in shapes]
    slots = torch.randint(-1, 3, (37,), dtype=torch.int32)
    got = activate(activation, products, slots.cuda(), layout == "interleaved")
    want = activate(activation, [one.cpu().double() for one in products], slots, layout == "interleaved")
    assert_close(got, want)
    assert_same_gradients(got, want, products)


@pytest.mark.gpu
def test_opcheck():
    ops, (input, _, weights) = torch.ops.blockscale, seeded_batch(9, "cuda")
    places, slots = torch.arange(27, device="cuda").view(9, 3), torch.arange(27, device="cuda")
    rows, shape_only = input.repeat(3, 1), ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.gather_rows.default, (input, slots, 3, weights, rows))
    torch.library.opcheck(ops.combine_rows.default, (rows, places, weights))
    for grad in (None, rows[:, :64]):
        arguments = (rows, None, None, grad, 2, 0, 1.0, 0.0, 0.0, False, 0.0, 0.0)
        torch.library.opcheck(ops.activate.default, arguments, test_utils=shape_only)
    with pytest.raises((ValueError, RuntimeError), match="width is 4"):
        ops.combine_rows(rows[:, :4], places, None)
    with pytest.raises((ValueError, RuntimeError), match=r"weights is float32 \[9, 2\]"):
        ops.combine_rows(rows, places, weights[:, :2])


def test_the_cpu_is_refused_by_name():
    with pytest.raises(RuntimeError, match="only GPUs have combine"):
        torch.ops.blockscale.combine_rows(torch.ones(2, 8), torch.zeros(1, 2, dtype=torch.int32), None)
