"""Our library, through its C API."""

import functools
from typing import ClassVar

import torch
from torch import Tensor

from bench import reference
from bench.contenders import c_api
from bench.contenders.base import Call, Contender, Settings, Sources
from bench.contenders.packed import HostLinears, Packed
from bench.data import Batch, Weights
from bench.timing import COPIES


def _arguments(batch: Batch, output: Tensor) -> c_api.MoeArgs:
    return c_api.MoeArgs(
        tokens=len(output),
        input=batch.hidden_states.data_ptr(),
        output=output.data_ptr(),
        topk_ids=batch.topk_ids.data_ptr(),
        topk_weights=batch.topk_weights.data_ptr(),
    )


class Blockscale(Contender):
    covers = "Everything from hidden_states, topk_ids and topk_weights to the summed output, the sort by expert too."
    default_activations: ClassVar[str] = "bf16"
    batch_invariant: ClassVar[bool] = False

    def __init__(self, weights: Weights, sources: Sources, copies: int = COPIES, activations: str = "") -> None:
        model = weights.model
        description = c_api.MoeDesc(
            device=c_api.FIRST_GPU if weights.down.codes.is_cuda else c_api.CPU,
            format=c_api.FORMATS[model.format],
            dtype=c_api.BF16,
            has_bias=model.has_bias,
            experts=model.experts,
            top_k=model.top_k,
            hidden=model.hidden,
            intermediate=model.intermediate,
            swiglu_alpha=model.swiglu.alpha,
            swiglu_limit=model.swiglu.limit or 0,
            swiglu_up_offset=model.swiglu.up_offset,
            activations=c_api.ACTIVATIONS[activations or self.default_activations],
            batch_invariant=self.batch_invariant,
        )
        self._packed = Packed(sources.library, "moe", description, weights.down.codes.device)
        gate, up = (HostLinears(weights.gate_up, first, step=2) for first in (0, 1))
        down = HostLinears(weights.down)
        described = [
            c_api.Expert(gate=gate.describe(expert), up=up.describe(expert), down=down.describe(expert))
            for expert in range(model.experts)
        ]
        self._packed.pack((c_api.Expert * model.experts)(*described), copies)

    @staticmethod
    def version(sources: Sources) -> str:
        return str(c_api.load(sources.library).blockscale_version().decode())

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        inputs = batch.hidden_states
        launch = self._packed.launcher(len(inputs))

        def run(copy: int) -> list[Tensor]:
            output = torch.empty_like(inputs)
            launch(_arguments(batch, output), copy)
            return [output]

        return Call(run, finish=lambda written: written[0], kernel=self._packed.kernel(len(inputs)))

    def bare_call(self, batch: Batch, output: Tensor) -> functools.partial[object]:
        return self._packed.bare_call(_arguments(batch, output), len(output))


class BlockscaleInvariant(Blockscale):
    batch_invariant = True


class BlockscaleFp8(Blockscale):
    default_activations = "fp8"
    slack = reference.FP8_LAYER_SLACK


class BlockscaleFp8Invariant(BlockscaleFp8):
    batch_invariant = True
