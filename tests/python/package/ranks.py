"""What each rank of test_distributed.py runs. Every rank makes the same seeded weights and checks its own results."""

import datetime
import os
import sys

import blockscale
import layers
import pytest
import torch
import torch.distributed as dist
from blockscale import distributed
from layers import GPT_OSS, HIDDEN, WIDTH, assert_close, seeded_batch, seeded_experts, seeded_weight


def assert_same_results(parallel, single, input, *rest):
    """The outputs, and the gradients of every floating-point argument."""
    inputs = [tensor.requires_grad_() for tensor in (input, *rest) if tensor.is_floating_point()]
    outputs = [layer(input, *rest) for layer in (parallel, single)]
    got, want = ([output, *torch.autograd.grad(output, inputs, output.detach().sin())] for output in outputs)
    for one, other in zip(got, want, strict=True):
        assert one.shape == other.shape
        if other.count_nonzero():
            assert_close(one.to(input.dtype), other.detach().double())


def held_bytes(layer):
    return sum(buffer.numel() for buffer in layer.buffers())


def check_moe(count, device, dtype):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts, shared = seeded_experts("mxfp4", count), layers.seeded_expert("mxfp4", 2 * WIDTH)
    options = {"swiglu": GPT_OSS._replace(limit=7), "device": device, "dtype": dtype}
    single = blockscale.MoE.from_weights(experts, shared, **options)
    for kind in (distributed.ExpertParallelMoE, distributed.TensorParallelMoE):
        layer = kind(experts, shared, **options)
        assert ranks == 1 or held_bytes(layer) < 0.8 * held_bytes(single)
        for tokens in (11, 0):
            assert_same_results(layer, single, *seeded_batch(tokens, device, dtype, count))
        with pytest.raises(ValueError, match="input is"):
            layer(torch.ones(2, 3), *seeded_batch(2)[1:])

    layer = distributed.ExpertParallelMoE(experts, shared, tokens="sharded", **options)
    # Rank 1 has no tokens. In the second batch, only the first rank's experts get any.
    for reach in (count, 0):
        batches = [seeded_batch((9, 0, 1, 20)[each % 4], device, dtype, reach) for each in range(ranks)]
        assert_same_results(layer, single, *batches[rank])


def check_linears(device, dtype):
    options = {"device": device, "dtype": dtype}
    first, second = (
        (seeded_weight(WIDTH, HIDDEN, "mxfp4"), torch.randn(WIDTH)),
        (seeded_weight(37, WIDTH, "mxfp4"), torch.randn(37)),
    )
    singles = [blockscale.QuantLinear.from_weights(*weights, **options) for weights in (first, second)]
    pair = [
        distributed.ColumnParallelLinear(*first, gather=False, **options),
        distributed.RowParallelLinear(*second, **options),
    ]
    input = torch.randn(2, 3, HIDDEN).to(device, dtype)
    assert_same_results(torch.nn.Sequential(*pair), torch.nn.Sequential(*singles), input)
    assert_same_results(distributed.ColumnParallelLinear(*second, **options), singles[1], input[..., :WIDTH].detach())


def check_a_rank_that_holds_nothing(device):
    """With one expert of one block, only the first rank has any weights."""
    weight = seeded_weight(32, 32, "mxfp4")
    experts, options = [blockscale.Expert(weight, weight, weight)], {"device": device}
    input, weights = torch.randn(4, 32).to(device), torch.rand(4, 1).to(device)
    routing = ids, _ = torch.zeros_like(weights, dtype=torch.int32), weights
    single, row = blockscale.MoE.from_weights(experts, **options), distributed.RowParallelLinear(weight, **options)
    summing = [kind(experts, **options) for kind in (distributed.ExpertParallelMoE, distributed.TensorParallelMoE)]
    cases = [(layer, single, input, routing) for layer in summing]
    cases.append((distributed.ExpertParallelMoE(experts, tokens="sharded", **options), single, input, routing))
    cases.append((row, blockscale.QuantLinear.from_weights(weight, **options), input[:, row.share], ()))
    for layer in summing:
        with pytest.raises(ValueError, match="topk_weights is int32"):
            layer(input.bfloat16(), ids, ids)
        with pytest.raises(ValueError, match="top_k must be"):
            layer(input.bfloat16(), ids[:, :0], weights[:, :0])
    for layer, whole, own, rest in cases:
        with pytest.raises(ValueError, match="input is float32"):
            layer(own, *rest)
        with pytest.raises(ValueError, match="input is on meta"):
            layer(own.to("meta", torch.bfloat16), *rest)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, torch.bfloat16):
                got, want = layer.to(dtype)(own, *rest), whole.to(dtype)(input, *rest)
            assert got.dtype == dtype
            assert_close(got, want.double())


def check_layers(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    for count in (3, 7):
        check_moe(count, device, dtype)
    check_linears(device, dtype)
    check_a_rank_that_holds_nothing(device)


def check_model(folder):
    from plain_models import assert_same_logits

    single = blockscale.from_pretrained(folder, dtype=torch.float32)
    has_experts = any(isinstance(module, blockscale.MoE) for module in single.modules())
    for parallel in ("experts", "tensor") if has_experts else ("tensor",):
        model = blockscale.from_pretrained(folder, dtype=torch.float32, parallel=parallel)
        assert held_bytes(model) < 0.8 * held_bytes(single)
        assert_same_logits(model, single)
        if parallel == "tensor" and model.config.model_type == "deepseek_v3":
            assert isinstance(model.model.layers[0].mlp.down_proj, distributed.RowParallelLinear)
        with pytest.raises(NotImplementedError, match="only its share"):
            model.save_pretrained(folder)


def lose_a_rank():
    layer = distributed.ExpertParallelMoE(seeded_experts(), tokens="sharded")
    layer(*seeded_batch(4))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(3)
    with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset)|broken pipe"):
        layer(*seeded_batch(4))
    os._exit(0)


if __name__ == "__main__":
    store, rank, ranks, task, *folders = sys.argv[1:]
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, int(ranks), int(rank))
    {"layers": check_layers, "lose": lose_a_rank}[task]()
    for folder in folders:
        check_model(folder)
    dist.barrier()
    dist.destroy_process_group()
