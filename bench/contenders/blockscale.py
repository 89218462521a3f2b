"""Our library, through the Python package. A graph's replay has none of Python's overhead."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import blockscale
from torch import Tensor

from bench import reference
from bench.cases import Model
from bench.contenders.base import Call, Contender, Settings, Sources
from bench.data import Batch, Linears, Weights
from bench.timing import COPIES

INVARIANCE_SWITCH = "BLOCKSCALE_BATCH_INVARIANT"
ACTIVATION_OPTIONS = ("activation_function", "swiglu", "situ", "clamp_after", "weights_on_input")


def matrices(linears: Linears, rows: slice = slice(None)) -> list[blockscale.Quantized]:
    """Those rows of each expert, as views: the device that holds them packs them."""
    global_scales = linears.global_scales.cpu() if linears.format == "nvfp4" else [None] * len(linears.codes)
    parts = zip(linears.codes[:, rows], linears.scales[:, rows], global_scales, strict=True)
    return [blockscale.Quantized(linears.format, *fields) for fields in parts]


def activations_option(activations: str) -> str | None:
    """The package's name for a row's `activations`."""
    return None if activations == "bf16" else activations


def experts_of(weights: Weights) -> list[blockscale.Expert]:
    gate = (weights.gate_up, slice(0, None, 2)) if weights.model.gated else None
    parts = gate, (weights.gate_up, slice(1, None, 2) if gate else slice(None)), (weights.down, slice(None))
    absent = [None] * weights.model.experts
    columns: list[Any] = [matrices(*part) if part else absent for part in parts]
    columns += [part[0].bias[:, part[1]].cpu() if part and part[0].bias is not None else absent for part in parts]
    return [blockscale.Expert(*fields) for fields in zip(*columns, strict=True)]


class Blockscale(Contender):
    covers = "Everything from hidden_states, topk_ids and topk_weights to the summed output, the sort by expert too."
    default_activations: ClassVar[str] = "bf16"

    def __init__(self, weights: Weights, sources: Sources, copies: int = COPIES, activations: str = "") -> None:
        experts, device = experts_of(weights), weights.down.codes.device
        options = {name: getattr(weights.model, name) for name in ACTIVATION_OPTIONS}
        options["activations"] = activations_option(activations or self.default_activations)
        self._layers = [blockscale.MoE.from_weights(experts, device=device, **options) for _ in range(copies)]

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

    @staticmethod
    def slack(model: Model) -> float:
        return reference.fp8_slack(reference.FP8_LAYER_SLACK, model.format)


class BlockscaleFp8Invariant(BlockscaleInvariant, BlockscaleFp8):
    pass
