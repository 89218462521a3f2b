"""Times a layer with one tiny scale, in an expert that every batch uses, beside the same layer without it."""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import blockscale
import torch

from bench import cases, recording, reference
from bench.contenders.blockscale import ACTIVATION_OPTIONS, experts_of
from bench.data import Batch, Weights, seeded_batches, seeded_weights
from bench.measure import start_cuda
from bench.results import Json
from bench.timing import COPIES, MEASURE, time_burst

MODEL, TOKENS = "gpt-oss-20b", (1, 16, 256, 4096)
TINY_SCALE = 1  # 2^-126
MODES: dict[str, dict[str, Any]] = {"bf16": {}, "f16": {"dtype": torch.float16}, "fp8": {"activations": "fp8"}}


def with_tiny_scale(weights: Weights, expert: int) -> Weights:
    odd = copy.deepcopy(weights)
    odd.gate_up.scales[expert, 1000, 7] = TINY_SCALE
    return odd


def timed(weights: Weights, mode: str, batches: list[Batch]) -> Iterator[tuple[float, float, str]]:
    """The microseconds, the error and the kernel for each batch."""
    options = {name: getattr(weights.model, name) for name in ACTIVATION_OPTIONS} | MODES[mode]
    layers = [blockscale.MoE.from_weights(experts_of(weights), device="cuda", **options) for _ in range(COPIES)]
    slack = reference.FP8_LAYER_SLACK if mode == "fp8" else 1
    for batch, expected in zip(batches, reference.layer(weights, batches), strict=True):
        arguments = batch.hidden_states.to(options.get("dtype", torch.bfloat16)), batch.topk_ids, batch.topk_weights
        us, outputs = time_burst(lambda call, given=arguments: [layers[call % COPIES](*given)], 4 * COPIES, MEASURE)  # type: ignore[misc]
        error = max(reference.checked_error(output, expected, slack) for (output,) in outputs)
        yield round(us, 2), error, layers[0].kernel(*batch.topk_ids.shape)


def measured_rows() -> Iterator[Json]:
    start_cuda()
    weights = seeded_weights(cases.models()[MODEL], "cuda")
    batches = [seeded_batches(cases.Cell(weights.model, tokens), 1, "cuda")[0] for tokens in TOKENS]
    expert = int(batches[0].topk_ids[0, 0])
    for batch in batches:
        if not (batch.topk_ids == expert).any():
            batch.topk_ids[0, 0] = expert
    for mode in MODES:
        pairs = zip(timed(weights, mode, batches), timed(with_tiny_scale(weights, expert), mode, batches), strict=True)
        for tokens, ((ordinary_us, *_), (us, error, kernel)) in zip(TOKENS, pairs, strict=True):
            row = {"suite": "odd_scales", "case": MODEL, "size": tokens, "activations": mode}
            yield row | {"us": us, "rel_error": error, "kernel": kernel, "peers_us": {"ordinary": ordinary_us}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.odd_scales", description=__doc__)
    recording.add_flags(parser)
    recording.record(measured_rows(), "cuda", parser.parse_args())


if __name__ == "__main__":
    main()
