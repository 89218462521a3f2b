"""What each rank of test_training_distributed.py runs: its gradients must be the mean of every rank's own."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
from blockscale import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def gradients(model, batch):
    model.zero_grad()
    model(batch).float().square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def expect_the_mean(got, single, batches):
    each = [gradients(single, batch) for batch in batches]
    for mine, *wanted in zip(got, *each, strict=True):
        torch.testing.assert_close(mine, torch.stack(wanted).float().mean(0), rtol=1e-5, atol=1e-6)


def main(rendezvous, rank, ranks):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, ranks, rank)
    torch.manual_seed(0)
    single = torch.nn.Sequential(nn.LayerNormLinear(64, 96), nn.Linear(96, 32))
    batches = [torch.randn(20 + 17 * each, 64) for each in range(ranks)]

    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    expect_the_mean(gradients(replicated, batches[rank]), single, batches)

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
