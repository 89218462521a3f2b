"""The ops under PyTorch's own checks, its compiler, and CUDA's graphs and streams."""

import dataclasses
import threading

import blockscale
import layers
import pytest
import torch
from blockscale._autograd import needs_backward
from layers import GPT_OSS, HIDDEN, TOP_K, assert_close, seeded_batch, seeded_experts, seeded_weight
from torch.utils._python_dispatch import TorchDispatchMode


class Everything(torch.nn.Module):
    """Calls every op."""

    def __init__(self):
        super().__init__()
        self.router = blockscale.QuantLinear.from_weights(seeded_weight(layers.EXPERTS, HIDDEN))
        self.experts = blockscale.MoE.from_weights(seeded_experts("mxfp4"), swiglu=GPT_OSS)
        self.grouped = blockscale.GroupedLinear.from_weights([seeded_weight(64, HIDDEN) for _ in range(2)])

    def forward(self, input, sizes):
        output = self.grouped(self.experts(input, *blockscale.route(self.router(input), TOP_K)), sizes)
        tiled = blockscale.quantize(output, "mxfp8", tiled=True)
        return output, blockscale.dequantize(blockscale.quantize(output, "nvfp4")), blockscale.dequantize(tiled)


def seeded_arguments(tokens, device):
    first = int(torch.randint(tokens, ()))
    return seeded_batch(tokens, device)[0], torch.tensor([first, tokens - first], dtype=torch.int32, device=device)


def assert_same(got, want):
    assert [torch.equal(*pair) for pair in zip(got, want, strict=True)] == [True] * len(want)


def test_compiling_is_not_taken_for_exporting():
    """It would cost a graph the fused steps around grouped products."""
    compiled = torch.compile(lambda x: x + needs_backward(False), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == 0


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "blockscale":
            self.arguments[op] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("with_grad", [False, True])
def test_every_op_passes_opcheck(device, with_grad):
    model, (input, sizes) = Everything().to(device), seeded_arguments(6, device)
    with Calls() as calls:
        model(input.requires_grad_(with_grad), sizes)
    assert {op.overloadpacket.__name__ for op in calls.arguments} == {
        "linear",
        "moe",
        "route",
        "quantize",
        "quantize_nvfp4",
        "dequantize",
    }
    for op, args in calls.arguments.items():
        needs_grad = with_grad and op.overloadpacket.__name__ in ("linear", "moe", "route")
        leaves = [
            arg.detach().requires_grad_(needs_grad and arg.is_floating_point()) if torch.is_tensor(arg) else arg
            for arg in args
        ]
        torch.library.opcheck(op, leaves)


def test_one_compiled_graph_serves_every_batch_size(device):
    model = Everything().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens, stance in [(7, "default"), (33, "fail_on_recompile")]:
        arguments = seeded_arguments(tokens, device)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*arguments), model(*arguments))


def test_the_backward_pass_compiles(device):
    model, (input, sizes) = Everything().to(device), seeded_arguments(9, device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    input.requires_grad_()
    assert_same(*(torch.autograd.grad(run(input, sizes)[0].sum(), input) for run in (compiled, model)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100])
def test_a_graph_replays_with_other_routing_and_other_weights(tokens):
    model, arguments = Everything().cuda(), seeded_arguments(tokens, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(*arguments)
    for _ in range(2):
        for tensor, new in zip(arguments, seeded_arguments(tokens, "cuda"), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_same(outputs, model(*arguments))
        model.load_state_dict(Everything().state_dict())


def with_odd_row(weight):
    scales = weight.scales.clone()
    scales[0, 0] = 10
    return dataclasses.replace(weight, scales=scales)


@pytest.mark.gpu
def test_weights_that_need_another_layout_are_refused_in_place():
    weight, input = seeded_weight(64, HIDDEN, "mxfp4"), seeded_batch(3, "cuda")[0].half()
    odd, options = with_odd_row(weight), {"device": "cuda", "dtype": torch.float16}
    layer, patched = (blockscale.QuantLinear.from_weights(source, **options) for source in (weight, odd))
    assert patched.kernel(1).endswith("_patched")
    with pytest.raises(ValueError, match="need another layout"):
        layer.set_weights(odd)
    assert_close(layer(input), layers.linear(input, weight))
    for source in (odd, weight, odd):
        patched.set_weights(source)
        assert_close(patched(input), layers.linear(input, source))


@pytest.mark.gpu
def test_a_shared_expert_that_needs_another_layout_is_refused_in_place():
    def expert(width, change=lambda weight: weight):
        inward = change(seeded_weight(width, HIDDEN, "mxfp4"))
        return blockscale.Expert(gate=inward, up=inward, down=seeded_weight(HIDDEN, width, "mxfp4"))

    experts, input = [expert(64)] * 2, seeded_batch(3, "cuda")[0].half()
    arguments = input, torch.ones(3, 1, dtype=torch.int32, device="cuda"), torch.ones(3, 1, device="cuda")
    layer, other = (blockscale.MoE.from_weights(experts, expert(96), device="cuda", dtype=torch.float16) for _ in "ab")
    before = layer(*arguments)
    with pytest.raises(ValueError, match="need another layout"):
        layer.set_weights(experts, expert(96, with_odd_row))
    assert torch.equal(layer(*arguments), before)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(*arguments), other(*arguments))


@pytest.mark.gpu
def test_a_call_waits_its_turn_on_the_current_stream_of_a_new_thread():
    model, (input, sizes) = Everything().cuda(), seeded_arguments(50, "cuda")
    want, late, got = model(input, sizes), torch.zeros_like(input), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            got.extend(model(late.copy_(input), sizes))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert_same(got, want)
