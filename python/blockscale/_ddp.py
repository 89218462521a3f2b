"""Keeps DistributedDataParallel from copying packed weights to a rank that reads another layout."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._packed_module import PackedModule


def _agree(values: list[int], ddp: DistributedDataParallel) -> list[bool]:
    """Whether all the ranks have each value."""
    own = torch.tensor(values, device=ddp._module_parameters[0].device)
    bounds = torch.stack([own, ~own])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, ddp.process_group)
    return (bounds[0] == ~bounds[1]).tolist()


def _guard_layouts(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """DDP takes its model after it has read which buffers to leave out, and before it broadcasts any."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or name in parent._modules or child is None:
        return
    tags = {path: module._tag for path, module in child.named_modules() if isinstance(module, PackedModule)}
    if not tags:
        return
    alike = _agree(list(tags.values()), parent) if all(_agree([len(tags)], parent)) else [False] * len(tags)
    for (path, tag), is_alike in zip(tags.items(), alike, strict=True):
        if not is_alike or tag == 0:  # A module without weights may yet get any layout.
            parent.parameters_to_ignore.add(f"{path}.packed".removeprefix("."))


def install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_guard_layouts)
