"""Our library, through the Python package. A graph's replay has none of Python's overhead."""

import contextlib
import os
from collections.abc import Iterator
from typing import ClassVar

import blockscale
from torch import Tensor

from bench import reference
from bench.contenders.base import Call, Contender, Settings, Sources
from bench.data import Batch, Linears, Weights
from bench.timing import COPIES

INVARIANCE_SWITCH = "BLOCKSCALE_BATCH_INVARIANT"


def host_matrices(linears: Linears, rows: slice = slice(None)) -> list[blockscale.Quantized]:
    """Those rows of each expert. Packing reads host memory, so they are fetched once for all the copies."""
    codes, scales = linears.codes[:, rows].contiguous().cpu(), linears.scales[:, rows].contiguous().cpu()
    global_scales = linears.global_scales.cpu() if linears.format == "nvfp4" else [None] * len(codes)
    return [blockscale.Quantized(linears.format, *parts) for parts in zip(codes, scales, global_scales, strict=True)]


def activations_option(activations: str) -> str | None:
    """The package's name for a row's `activations`."""
    return None if activations == "bf16" else activations


def _experts(weights: Weights) -> list[blockscale.Expert]:
    parts = (weights.gate_up, slice(0, None, 2)), (weights.gate_up, slice(1, None, 2)), (weights.down, slice(None))
    matrices = [host_matrices(linears, rows) for linears, rows in parts]
    biases = [linears.bias[:, rows].cpu() for linears, rows in parts if linears.bias is not None]
    return [blockscale.Expert(*fields) for fields in zip(*matrices, *biases, strict=True)]


class Blockscale(Contender):
    covers = "Everything from hidden_states, topk_ids and topk_weights to the summed output, the sort by expert too."
    default_activations: ClassVar[str] = "bf16"

    def __init__(self, weights: Weights, sources: Sources, copies: int = COPIES, activations: str = "") -> None:
        experts, device = _experts(weights), weights.down.codes.device
        option = activations_option(activations or self.default_activations)
        self._layers = [
            blockscale.MoE.from_weights(experts, device=device, swiglu=weights.model.swiglu, activations=option)
            for _ in range(copies)
        ]

    @staticmethod
    def version(sources: Sources) -> str:
        return blockscale.__version__

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        def run(copy: int) -> list[Tensor]:
            return [self._layers[copy](batch.hidden_states, batch.topk_ids, batch.topk_weights)]

        return Call(run, finish=lambda written: written[0], kernel=self._layers[0].kernel(*batch.topk_ids.shape))


@contextlib.contextmanager
def _batch_invariance() -> Iterator[None]:
    """The package has only a switch for the process, which the other contenders share."""
    before = os.environ.get(INVARIANCE_SWITCH, "0")
    os.environ[INVARIANCE_SWITCH] = "1"
    try:
        yield
    finally:
        os.environ[INVARIANCE_SWITCH] = before


class BlockscaleInvariant(Blockscale):
    @_batch_invariance()
    def __init__(self, weights: Weights, sources: Sources) -> None:
        super().__init__(weights, sources)

    @_batch_invariance()
    def prepare(self, batch: Batch, settings: Settings) -> Call:
        call = super().prepare(batch, settings)
        return Call(_batch_invariance()(call.run), call.finish, call.kernel)


class BlockscaleFp8(Blockscale):
    default_activations = "fp8"
    slack = reference.FP8_LAYER_SLACK


class BlockscaleFp8Invariant(BlockscaleInvariant, BlockscaleFp8):
    pass
