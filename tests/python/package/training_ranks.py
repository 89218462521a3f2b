"""What each rank of test_training_distributed.py runs: its gradients must be the mean of every rank's own."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
from blockscale import QuantLinear, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def gradients(model, batch):
    model.zero_grad()
    model(batch).float().square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def expect_the_mean(got, single, batches):
    each = [gradients(single, batch) for batch in batches]
    for mine, *wanted in zip(got, *each, strict=True):
        torch.testing.assert_close(mine, torch.stack(wanted).float().mean(0), rtol=1e-5, atol=1e-6)


def frozen(format, seed):
    torch.manual_seed(seed)
    return QuantLinear.from_linear(torch.nn.Linear(64, 64), format)


def expect_packed_weights_to_move_only_within_a_layout(rank):
    """Two formats of one size stand for the layouts of two unlike GPUs."""
    format, batch = "mxfp8_e5m2" if rank else "mxfp8", torch.randn(5, 64)
    alike, unlike, late = (
        frozen("mxfp8", rank),
        frozen(format, 0),
        QuantLinear(64, 64, format=format, dtype=torch.float32),
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(alike, unlike, late, torch.nn.Linear(64, 8)))
    late.set_weights(*unlike.get_weights())
    if rank == 0:
        model.module = model.module  # One rank may do this, as to compile it, without the others.
    gradients(model, batch)
    assert torch.equal(alike(batch), frozen("mxfp8", 0)(batch))
    for layer in (unlike, late):
        assert torch.equal(layer(batch), frozen(format, 0)(batch))


def main(rendezvous, rank, ranks):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, ranks, rank)
    torch.manual_seed(0)
    single = torch.nn.Sequential(nn.LayerNormLinear(64, 96), nn.Linear(96, 32))
    batches = [torch.randn(20 + 17 * each, 64) for each in range(ranks)]

    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    expect_the_mean(gradients(replicated, batches[rank]), single, batches)
    expect_packed_weights_to_move_only_within_a_layout(rank)

    sharded, mesh = copy.deepcopy(single), dist.init_device_mesh("cpu", (ranks,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert sharded[0].weight.to_local().shape == (96 // ranks, 64)
    got = [grad.full_tensor() for grad in gradients(sharded, batches[rank])]
    expect_the_mean(got, single.bfloat16(), [batch.bfloat16() for batch in batches])
    dist.barrier()
    os._exit(0)  # Gloo's threads can abort an orderly exit.


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
