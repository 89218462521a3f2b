"""Packed modules behave as PyTorch's own do, or raise."""

import copy
import io

import blockscale
import layers
import pytest
import torch
from layers import seeded_batch, seeded_experts, seeded_weight
from torch.autograd import forward_ad
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.fx.experimental.proxy_tensor import make_fx

KINDS = ["linear", "grouped", "moe"]


def make(kind, device="cpu"):
    """A module with new weights, and the arguments of a call."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    input, ids, factors = seeded_batch(6, device, dtype)
    weights = [seeded_weight(64, layers.HIDDEN) for _ in range(2)]
    options = {"device": device, "dtype": dtype}
    if kind == "linear":
        return blockscale.QuantLinear.from_weights(weights[0], torch.randn(64), **options), (input,)
    if kind == "grouped":
        return blockscale.GroupedLinear.from_weights(weights, **options), (input, torch.tensor([2, 4], device=device))
    return blockscale.MoE.from_weights(seeded_experts("nvfp4"), **options), (input, ids, factors)


def reloaded(module, **options):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_meta_module_takes_only_meta_tensors(kind):
    module, arguments = make(kind)
    shape = module(*arguments).shape
    module.to("meta")
    output = module(*(tensor.to("meta") for tensor in arguments))
    assert (output.is_meta, output.shape) == (True, shape)
    with pytest.raises(ValueError, match="on cpu and meta"):
        module(*arguments)


def test_functions_refuse_a_mix_of_meta_and_real_tensors():
    with pytest.raises(ValueError, match="on cpu and meta"):
        blockscale.quantize(torch.ones(2, 32), "nvfp4", global_scale=torch.ones((), device="meta"))


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_raises(kind):
    module, (input, *rest) = make(kind)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: module(x, *rest), (input,), (input,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        blockscale.route(forward_ad.make_dual(input, input), 2)


TRACERS = {
    "export": lambda module, arguments: torch.export.export(module, arguments).module(),
    "strict export": lambda module, arguments: torch.export.export(module, arguments, strict=True).module(),
    "make_fx": lambda module, arguments: make_fx(module)(*arguments),
    "jit": torch.jit.trace,
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", ["linear", "moe"])
def test_a_traced_module_passes_gradients_though_its_example_needed_none(kind, tracer):
    module, (input, *rest) = make(kind)
    traced = TRACERS[tracer](module, (input, *rest))
    input.requires_grad_()
    got, want = (torch.autograd.grad(call(input, *rest).sum(), input)[0] for call in (traced, module))
    assert want.any()
    assert torch.equal(got, want)


@pytest.mark.parametrize("kind", KINDS)
def test_map_location_moves_a_pickled_module(kind, device):
    module, _ = make(kind, device)
    assert reloaded(module, map_location="meta").device.type == "meta"
    moved = reloaded(module, map_location="cpu")
    assert moved.device.type == "cpu"
    assert all(
        torch.equal(tensor.float(), module.state_dict()[key].float()) for key, tensor in moved.state_dict().items()
    )
    assert reloaded(moved, map_location=device).device == module.device


@pytest.mark.parametrize("kind", KINDS)
def test_distributed_checkpoint_state_dicts_round_trip(kind):
    (source, arguments), (target, _) = make(kind), make(kind)
    assert not torch.equal(target(*arguments), source(*arguments))
    state = get_model_state_dict(torch.nn.ModuleDict({"layer": source}))
    assert state.keys() == {f"layer.{key}" for key in source.state_dict()}
    set_model_state_dict(torch.nn.ModuleDict({"layer": target}), state)
    assert torch.equal(target(*arguments), source(*arguments))


def test_what_a_user_adds_to_a_module_is_copied_saved_and_converted():
    module, _ = make("linear")
    module.gain = torch.nn.Parameter(torch.randn(3))
    module.register_buffer("steps", torch.tensor(7))
    module.adapter = torch.nn.Linear(2, 2)
    twin = copy.deepcopy(module)
    assert twin.steps == 7
    twin.gain.data.zero_()
    twin.load_state_dict(module.state_dict())
    assert torch.equal(twin.gain, module.gain)
    assert twin.half().gain.dtype == twin.adapter.weight.dtype == twin.dtype == torch.float16


def test_no_integer_wraps(device):
    module, (input, _) = make("grouped", device)
    for sizes, meant in (([2**32 + 1, 0], [6, 0]), ([1 - 2**32, 2**31], [0, 6])):
        assert torch.equal(*(module(input, torch.tensor(one, device=device)) for one in (sizes, meant)))
    with pytest.raises(ValueError, match="rows is 18446744073709551617"):
        module.kernel(2**64 + 1)
    with pytest.raises(ValueError, match="top_k is 18446744073709551618"):
        make("moe")[0].kernel(1, 2**64 + 2)
