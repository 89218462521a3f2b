"""torch.distributed's collectives, with gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def _fresh(output: Tensor) -> Tensor:
    """Under torch.compile, an autograd function gets gradients of 0 if its last step wrote its output in place."""
    return output.clone() if torch.compiler.is_compiling() else output


def _summed(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return _fresh(total.to(tensor.dtype))


def _exchanged(tensor: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
    return _fresh(result)


class Replicated(torch.autograd.Function):
    """Marks a tensor that every rank has whole. Each computes a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


class Sum(torch.autograd.Function):
    """Over the ranks, in float32."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Gather(torch.autograd.Function):
    """Puts the ranks' columns side by side."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, widths: list[int], group: Group) -> Tensor:
        rank = dist.get_rank(group)
        ctx.own = sum(widths[:rank]), widths[rank]
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - widths[rank])).contiguous()
        pieces = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(pieces, padded, group=group)
        return torch.cat([piece[..., :width] for piece, width in zip(pieces, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(-1, *ctx.own), None, None


class Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and takes `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        ctx.way_back = received, sent, group
        return _exchanged(tensor, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchanged(grad, *ctx.way_back), None, None, None
