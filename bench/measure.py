"""The jobs that a worker runs on the GPU. Weights and references stay there from one job to the next."""

import functools
import importlib.metadata
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from bench import contenders, floors, reference
from bench.cases import Cell, Model
from bench.contenders.base import Contender, Settings, Sources, Variant
from bench.data import Batch, Weights, seeded_batches, seeded_weights
from bench.routing import experts_used
from bench.timing import COPIES, MEASURE, Pace, time_burst

SETTLED_BYTES_PER_SECOND = 100e9


@dataclass(frozen=True)
class Measurement:
    us: float
    rel_error: float  # the largest of any call's
    kernel: str | None


@functools.cache
def start_cuda() -> None:
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no NVIDIA GPU")
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


def release_memory() -> None:
    """Then waits, since a read that was timed just after 25 GB had been given back came out 17% slow."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / SETTLED_BYTES_PER_SECOND)


@functools.lru_cache(maxsize=2)  # a model, and its MXFP4 twin
def _weights(model: Model) -> Weights:
    return seeded_weights(model, "cuda")


@functools.lru_cache(maxsize=32)
def _problem(cell: Cell, model_as_run: Model, pace: Pace) -> tuple[list[Batch], list[Tensor]]:
    batches = seeded_batches(cell, pace.draws(experts_used(cell) * cell.model.expert_bytes), "cuda")
    return batches, reference.layer(_weights(model_as_run), batches)


_resident: dict[tuple[type[Contender], Model], Contender] = {}


def _load(kind: type[Contender], model: Model, sources: Sources) -> Contender:
    if (kind, model) not in _resident:
        _resident.clear()  # First, since two contenders' copies may not fit together.
        release_memory()
        _resident[kind, model] = kind(_weights(model), sources)
    return _resident[kind, model]


def time_layer(name: str, cell: Cell, settings: Settings, sources: Sources, pace: Pace) -> Measurement:
    start_cuda()
    release_memory()  # The last graph's memory serves nothing else until then.
    kind = contenders.find(name, sources)
    model = kind.model_as_run(cell.model)
    contender = _load(kind, model, sources)
    batches, expected = _problem(cell, model, pace)
    calls = [contender.prepare(batch, settings) for batch in batches]
    us, outputs = time_burst(lambda index: calls[index // COPIES].run(index % COPIES), len(calls) * COPIES, pace)
    errors = [
        reference.checked_error(calls[index // COPIES].finish(written), expected[index // COPIES], kind.slack(model))
        for index, written in enumerate(outputs)
    ]
    return Measurement(us, max(errors), calls[0].kernel)


@functools.cache
def time_read(size_bytes: int, pace: Pace = MEASURE) -> float:
    start_cuda()
    _resident.clear()
    release_memory()
    return floors.read_us(size_bytes, pace)


def tflops(activations: str) -> float:
    start_cuda()
    return floors.tflops(activations)


def describe_machine() -> tuple[str, dict[str, str]]:
    """The GPU's name, and the versions of what every contender runs on."""
    start_cuda()
    versions = {"cuda": str(torch.version.cuda), "torch": str(torch.__version__)}
    return torch.cuda.get_device_name(), versions | {"triton": importlib.metadata.version("triton")}


def describe_contender(name: str, sources: Sources) -> tuple[str, str]:
    """Its version, and what its time covers."""
    kind = contenders.find(name, sources)
    return kind.version(sources), kind.covers


def variants(name: str, cell: Cell, sources: Sources) -> list[Variant]:
    return contenders.find(name, sources).variants(cell)


def compile_kernels(name: str, cell: Cell, settings: Settings, sources: Sources) -> None:
    contenders.find(name, sources).compile(cell, settings, sources)
