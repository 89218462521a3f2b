"""One model's rows: every contender in turn on the same batches, each output checked."""

import ctypes
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from bench import reference
from bench.cases import Cell, Model
from bench.contenders.base import Call, Sources
from bench.contenders.blockscale import Blockscale
from bench.contenders.grouped_mm_bf16 import GroupedMm
from bench.cpu.floors import FLAGS, bytes_read, read_calls
from bench.cpu.ggml import Ggml
from bench.data import E8M0_BIAS, Batch, Weights, empty_weights, seeded_batches
from bench.results import Json

CYCLE_BYTES = 400 * 10**6  # of FP4 weights, read before a contender comes back to the same expert
LEAST_ROUNDS = 5
INT8_SLACK = 3  # The reference does not quantize activations, which costs about 1e-2 by itself.


def random_weights(model: Model) -> Weights:
    """Random codes under scales of two binades. Quantizing Gaussians would take longer than the measurements."""
    generator = torch.Generator().manual_seed(0)
    weights = empty_weights(model, "cpu")
    for linears, gain in ((weights.gate_up, 3.0), (weights.down, 0.25)):
        linears.codes.view(torch.int64).random_(-(2**63), None, generator=generator)
        exponent = round(math.log2(gain / 4 / math.sqrt(2 * linears.codes.shape[2])))
        if model.format == "mxfp4":
            linears.scales.random_(E8M0_BIAS + exponent, E8M0_BIAS + exponent + 2, generator=generator)
            linears.global_scales.fill_(1)
        else:
            linears.scales.random_(0x38, 0x48, generator=generator)  # 1 to 3.75
            linears.global_scales.fill_(2.0**exponent)
        if linears.bias is not None:
            linears.bias.copy_(linears.bias.normal_(std=gain / 4, generator=generator).bfloat16())
    return weights


@dataclass
class Entrant:
    prepare: Callable[[Batch], Call]
    expected: dict[int, list[Tensor]]  # By token count, for each batch.
    slack: float = 1


@dataclass
class Result:
    kernel: str | None
    round_us: list[float] = field(default_factory=list)
    rel_error: float = 0

    @property
    def us(self) -> float:
        return round(min(self.round_us), 1)


def race(
    entrants: dict[str, Entrant], batches: Sequence[Batch], seconds: float, probes: dict[str, list[Call]]
) -> dict[str, Result]:
    """In a round, each contender runs every batch. Its time is the median call of its best round."""
    tokens = len(batches[0].topk_ids)
    calls = {name: [entrant.prepare(batch) for batch in batches] for name, entrant in entrants.items()} | probes
    results = {name: Result(calls[name][0].kernel) for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        written: dict[str, list[Sequence[Tensor]]] = {name: [] for name in calls}
        for name, result in results.items():
            samples = []
            for call in calls[name]:
                start = time.perf_counter()
                written[name].append(call.run(0))
                samples.append(time.perf_counter() - start)
            result.round_us.append(statistics.median(samples) * 1e6)
    for name, entrant in entrants.items():
        for call, tensors, expected in zip(calls[name], written[name], entrant.expected[tokens], strict=True):
            try:
                error = reference.checked_error(call.finish(tensors), expected, entrant.slack)
            except reference.WrongOutputError as wrong:
                raise reference.WrongOutputError(f"{name} at {tokens} tokens: {wrong}") from None
            results[name].rel_error = max(results[name].rel_error, float(f"{error:.2e}"))
    return results


def _batches(cell: Cell) -> list[Batch]:
    experts = min(cell.slots, cell.model.experts)
    return seeded_batches(cell, math.ceil(CYCLE_BYTES / (experts * cell.model.expert_bytes)), "cpu")


def _expected(weights: Weights, batches: dict[int, list[Batch]]) -> dict[int, list[Tensor]]:
    outputs = iter(reference.layer(weights, [batch for some in batches.values() for batch in some]))
    return {tokens: [next(outputs) for _ in some] for tokens, some in batches.items()}


def measure_model(
    model: Model,
    token_counts: Sequence[int],
    sources: Sources,
    ggml: ctypes.CDLL,
    gflops: dict[str, float],
    seconds: float,
) -> Iterator[Json]:
    """ggml gets an NVFP4 model in MXFP4, so blockscale runs it in both formats."""
    forms = {model.name: model}
    if model.format != "mxfp4":
        forms[f"{model.name}/mxfp4"] = replace(model, format="mxfp4")
    batches = {tokens: _batches(Cell(model, tokens)) for tokens in token_counts}
    entrants = {}
    for case, form in forms.items():
        weights = random_weights(form)
        expected = _expected(weights, batches)
        for activations in FLAGS:
            ours = Blockscale(weights, sources, copies=1, activations=activations)
            slack = INT8_SLACK if activations == "int8" else 1
            entrants[f"{case} {activations}"] = Entrant(partial(ours.prepare, settings={}), expected, slack)
        if form.format == "mxfp4":
            entrants["ggml"] = Entrant(Ggml(weights, ggml).prepare, expected, INT8_SLACK)
        if form is model:
            entrants["torch"] = Entrant(partial(GroupedMm(weights, sources, copies=1).prepare, settings={}), expected)

    for tokens in token_counts:
        probed_bytes = bytes_read(Cell(model, tokens))
        results = race(entrants, batches[tokens], seconds, {"read": read_calls(probed_bytes, len(batches[tokens]))})
        bytes_per_us = probed_bytes / results["read"].us
        peers = {name: results[name] for name in ("ggml", "torch")}
        for case, form in forms.items():
            for activations in FLAGS:
                result, cell = results[f"{case} {activations}"], Cell(form, tokens)
                read_us = round(bytes_read(cell) / bytes_per_us, 1)
                math_us = round(cell.flops / gflops[activations] / 1e3, 1)
                yield {
                    "suite": "moe",
                    "case": case,
                    "size": tokens,
                    "activations": activations,
                    "us": result.us,
                    "floor_us": max(read_us, math_us),
                    "read_us": read_us,
                    "read_gb_per_s": round(bytes_per_us / 1e3, 1),
                    "math_us": math_us,
                    "kernel": result.kernel,
                    "rel_error": result.rel_error,
                    "peers_us": {name: peer.us for name, peer in peers.items()},
                    "peers_rel_error": {name: peer.rel_error for name, peer in peers.items()},
                }
