"""PyTorch's grouped GEMM on the decoded weights: what a layer costs when it is not quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench import reference
from bench.contenders.base import Call, Contender, Settings, Sources
from bench.data import Batch, Linears, Weights
from bench.routing import sort_by_expert
from bench.timing import COPIES


def _decoded_copies(linears: Linears, copies: int) -> list[Tensor]:
    first = torch.stack([linears.decode(expert).bfloat16() for expert in range(len(linears.codes))])
    return [first.mT, *(first.clone().mT for _ in range(copies - 1))]


class GroupedMm(Contender):
    covers = (
        "The two GEMMs alone, on BF16 weights. Not timed: the sort by expert, the gather, the biases, the activation "
        "and the weighted sum."
    )

    def __init__(self, weights: Weights, sources: Sources, copies: int = COPIES) -> None:
        self._weights = weights
        self._gate_up = _decoded_copies(weights.gate_up, copies)
        self._down = _decoded_copies(weights.down, copies)

    @staticmethod
    def version(sources: Sources) -> str:
        return str(torch.__version__)

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        weights = self._weights
        order = sort_by_expert(batch.topk_ids, weights.model.experts)
        expert_of_row = batch.topk_ids.flatten()[order.slot_of_row]
        ends = order.offsets[1:].clone()

        def biased(product: Tensor, linears: Linears) -> Tensor:
            return product.float() if linears.bias is None else product + linears.bias[expert_of_row]

        def activate(gate_up: Tensor) -> Tensor:
            return reference.swiglu(biased(gate_up, weights.gate_up), weights.model.swiglu).bfloat16()

        gathered = batch.hidden_states[order.token_of_row]
        activated = activate(torch._grouped_mm(gathered, self._gate_up[0], offs=ends))

        def run(copy: int) -> list[Tensor]:
            gate_up = torch._grouped_mm(gathered, self._gate_up[copy], offs=ends)
            return [gate_up, torch._grouped_mm(activated, self._down[copy], offs=ends)]

        def finish(written: Sequence[Tensor]) -> Tensor:
            gate_up, down = written
            if not torch.equal(activate(gate_up), activated):
                raise reference.WrongOutputError("the first GEMM's timed output is not what the second was given")
            return reference.combine(biased(down, weights.down)[order.row_of_slot.flatten()], batch.topk_weights)

        return Call(run, finish)
