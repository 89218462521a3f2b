"""Keeps DistributedDataParallel from copying packed weights to a rank that reads another layout."""

import zlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._packed_module import PackedModule


def _guard_layouts(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """DDP takes its model after it has read which buffers to leave out, and before it broadcasts any."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    tags = {path: module._tag for path, module in child.named_modules() if isinstance(module, PackedModule)}
    if not tags:
        return
    digest = zlib.crc32(repr(tags).encode())
    device = next(parameter.device for parameter in child.parameters() if parameter.requires_grad)
    bounds = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, parent.process_group)
    if bounds.sum() != 0:
        parent.parameters_to_ignore.update(f"{path}.packed".removeprefix(".") for path in tags)


def install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_guard_layouts)
