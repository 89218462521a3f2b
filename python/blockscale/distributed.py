"""Layers that are spread over the ranks of a torch.distributed group.

Every rank makes a layer from the same arguments. Matrices from a `Checkpoint` are read only where the rank's share
lies. Other options are those of `MoE` and `QuantLinear`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._activations import Swiglu
from ._collectives import Exchange, Gather, Group, Replicated, Sum
from ._formats import Expert, Matrix, choose, describe, format_of
from ._modules import MoE, QuantLinear, as_experts, as_swiglu, with_device
from ._packing import DTYPES

__all__ = ["ColumnParallelLinear", "ExpertParallelMoE", "RowParallelLinear", "TensorParallelMoE", "shares"]

_MAX_TOP_K = 64  # The library's limit.


def shares(length: int, ranks: int, block: int = 1) -> list[slice]:
    """Each rank's run of whole blocks. The first ranks get one block more, and the last may get none."""
    each, extra = divmod(-(-length // block), ranks)
    edges = [min((rank * each + min(rank, extra)) * block, length) for rank in range(ranks + 1)]
    return list(map(slice, edges, edges[1:]))


def _length(share: slice) -> int:
    return int(share.stop - share.start)


def _zeros(width: int, *inputs: Tensor) -> Tensor:
    """What a rank with no share gives. It depends on the inputs, so that the rank takes part in a backward pass."""
    column = sum(tensor[..., :0].sum(-1, keepdim=True).to(inputs[0].dtype) for tensor in inputs)
    return column + inputs[0].new_zeros(*inputs[0].shape[:-1], width)


def _apply(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result


class _Parallel(torch.nn.Module):
    def __init__(self, group: Group) -> None:
        super().__init__()
        if not dist.is_initialized():
            raise RuntimeError("torch.distributed is not initialized; call init_process_group, under torchrun")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in group")

    def _shares(self, length: int, weight: Matrix) -> list[slice]:
        return shares(length, self.ranks, format_of(weight.format).block)


class _MaybeEmpty(_Parallel):
    """A rank that holds nothing must cast and refuse what the others do, or it would misread them or wait for them."""

    _like: Tensor

    def __init__(self, weight: Matrix, group: Group, options: dict[str, Any]) -> None:
        super().__init__(group)
        dtype = choose(DTYPES, options.get("dtype", torch.bfloat16), "dtype")
        # It has the layer's type and device, and follows `to`.
        like = torch.empty(0, dtype=dtype, device=with_device(weight, options)["device"])
        self.register_buffer("_like", like, persistent=False)

    def _check_devices(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if tensor.device != self._like.device:
                raise ValueError(f"{name} is on {tensor.device}, but must be on {self._like.device}")

    def _cast(self, input: Tensor) -> Tensor:
        if input.dtype != self._like.dtype and not torch.is_autocast_enabled(input.device.type):
            raise ValueError(f"input is {describe(input)}, but the weights are packed for {self._like.dtype}")
        return input.to(self._like.dtype)


def _for_shared(options: dict[str, Any]) -> dict[str, Any]:
    """The shared expert runs as a layer of one routed expert, and so takes its own limit as theirs."""
    if (limit := options.get("shared_limit")) is None:
        return options
    return options | {"swiglu": as_swiglu(options.get("swiglu", Swiglu()))._replace(limit=limit)}


class _ParallelMoE(_MaybeEmpty):
    def __init__(self, experts: Sequence[Expert], group: Group, options: dict[str, Any]) -> None:
        super().__init__(experts[0].up, group, options)
        self.hidden = experts[0].up.shape[1]
        self.routed: MoE | None = None
        self.shared: MoE | None = None

    def _check(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        if input.shape[-1:] != (self.hidden,):
            raise ValueError(f"input is {describe(input)}, but must be [..., {self.hidden}]")
        if topk_ids.shape[:-1] != input.shape[:-1] or topk_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"topk_ids is {describe(topk_ids)}, but must be integers for input, {describe(input)}")
        if topk_weights.shape != topk_ids.shape:
            raise ValueError(f"topk_weights is {describe(topk_weights)}, but topk_ids is {describe(topk_ids)}")
        if not topk_ids.dim() or not 1 <= topk_ids.shape[-1] <= _MAX_TOP_K:
            raise ValueError(f"topk_ids is {describe(topk_ids)}, but top_k must be from 1 to {_MAX_TOP_K}")
        self._check_devices(input=input, topk_ids=topk_ids, topk_weights=topk_weights)

    def _routed(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _zeros(self.hidden, input, weights) if self.routed is None else self.routed(input, ids, weights)

    def _plus_shared(self, output: Tensor, input: Tensor) -> Tensor:
        if self.shared is None:
            return output
        ids = input.new_zeros(*input.shape[:-1], 1, dtype=torch.int32)
        shared: Tensor = self.shared(input, ids, torch.ones_like(ids, dtype=torch.float32))
        return output + shared

    def _sum_over_ranks(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if weights.dtype not in DTYPES:
            raise ValueError(f"topk_weights is {describe(weights)}, but must be bfloat16, float16 or float32")
        input, weights = self._cast(_apply(Replicated, input, self.group)), _apply(Replicated, weights, self.group)
        return _apply(Sum, self._plus_shared(self._routed(input, ids, weights), input), self.group)


class ExpertParallelMoE(_ParallelMoE):
    """Each rank holds a run of whole experts.

    With `tokens="replicated"` every rank passes the same batch, and the outputs are summed. With `"sharded"` each
    passes its own, and a token travels to the ranks that hold its experts; that reads counts on the host.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        shared: Expert | None = None,
        *,
        tokens: str = "replicated",
        group: Group = None,
        **options: Any,
    ) -> None:
        experts, shared = as_experts(experts, shared)
        super().__init__(experts, group, options)
        self.tokens = choose(dict.fromkeys(["replicated", "sharded"]), tokens, "tokens")
        self._every_share = shares(len(experts), self.ranks)
        self.share = self._every_share[self.rank]
        if _length(self.share):
            self.routed = MoE.from_weights(experts[self.share], **options)
        if shared is not None and (tokens == "sharded" or self.rank == self.ranks - 1):
            self.shared = MoE.from_weights([shared], **_for_shared(options))

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        self._check(input, topk_ids, topk_weights)
        if self.tokens == "replicated":
            return self._sum_over_ranks(input, topk_ids - self.share.start, topk_weights)
        input = self._cast(input) if input.numel() else input.to(self._like.dtype)
        rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (input, topk_ids, topk_weights))
        return self._plus_shared(self._visit_experts(*rows).view(input.shape), input)

    def _visit_experts(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A token goes to a rank once, however many of its experts are there."""
        is_wanted = torch.stack([((ids >= share.start) & (ids < share.stop)).any(-1) for share in self._every_share])
        counts, ones = is_wanted.sum(-1), [1] * self.ranks
        sent, received = counts.tolist(), _apply(Exchange, counts, ones, ones, self.group).tolist()
        tokens = is_wanted.nonzero()[:, 1]
        # Fixed types, since a rank with no tokens may well pass others.
        rows, ids, weights = (
            _apply(Exchange, tensor[tokens], sent, received, self.group)
            for tensor in (input, ids.long(), weights.float())
        )
        results = _apply(Exchange, self._routed(rows, ids - self.share.start, weights), received, sent, self.group)
        output = torch.zeros_like(input, dtype=torch.float32)
        # A rank at a time: no token repeats within one, so the sums have a fixed order.
        for owners, result in zip(tokens.split(sent), results.split(sent), strict=True):
            output.index_add_(0, owners, result.float())
        return output.to(input.dtype)


class TensorParallelMoE(_ParallelMoE):
    """Each rank holds a run of every expert's intermediate blocks. Every rank passes the same batch."""

    def __init__(
        self, experts: Sequence[Expert], shared: Expert | None = None, *, group: Group = None, **options: Any
    ) -> None:
        experts, shared = as_experts(experts, shared)
        super().__init__(experts, group, options)
        self.routed = self._own_slices(experts, options)
        self.shared = None if shared is None else self._own_slices([shared], _for_shared(options))

    def _own_slices(self, experts: Sequence[Expert], options: dict[str, Any]) -> MoE | None:
        own = self._shares(experts[0].up.shape[0], experts[0].up)[self.rank]

        def sliced(expert: Expert) -> Expert:
            biases = [None if bias is None else bias[own] for bias in (expert.gate_bias, expert.up_bias)]
            biases.append(expert.down_bias if self.rank == 0 else None)
            return Expert(
                expert.gate and expert.gate.part(own), expert.up.part(own), expert.down.part(cols=own), *biases
            )

        return MoE.from_weights([sliced(expert) for expert in experts], **options) if _length(own) else None

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        self._check(input, topk_ids, topk_weights)
        return self._sum_over_ranks(input, topk_ids, topk_weights)


class ColumnParallelLinear(_Parallel):
    """Each rank holds some outputs. Without `gather` it returns only those, as `RowParallelLinear` takes them."""

    def __init__(
        self, weight: Matrix, bias: Tensor | None = None, *, gather: bool = True, group: Group = None, **options: Any
    ) -> None:
        super().__init__(group)
        every = self._shares(weight.shape[0], weight)
        self.share, self.gather, self._widths = every[self.rank], gather, list(map(_length, every))
        own_bias = None if bias is None else bias[self.share]
        self.local = QuantLinear.from_weights(weight.part(self.share), own_bias, **options)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.local(_apply(Replicated, input, self.group))
        return _apply(Gather, output, self._widths, self.group) if self.gather else output


class RowParallelLinear(_MaybeEmpty):
    """Each rank holds some input blocks, and passes `input[..., layer.share]`. The outputs are summed."""

    def __init__(self, weight: Matrix, bias: Tensor | None = None, *, group: Group = None, **options: Any) -> None:
        super().__init__(weight, group, options)
        self.out_features, in_features = weight.shape
        self.share = self._shares(in_features, weight)[self.rank]
        own = weight.part(cols=self.share), bias if self.rank == 0 else None
        self.local = QuantLinear.from_weights(*own, **options) if _length(self.share) else None

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (_length(self.share),):
            raise ValueError(f"input is {describe(input)}, but this rank's share is {_length(self.share)} columns")
        self._check_devices(input=input)
        input = self._cast(input)
        return _apply(Sum, _zeros(self.out_features, input) if self.local is None else self.local(input), self.group)
