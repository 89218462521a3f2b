"""The CPU benchmark. Its ggml contender is tested if BLOCKSCALE_GGML names the folder of ggml's libraries."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench import reference
from bench.cases import Cell
from bench.contenders.base import Call, Sources
from bench.cpu import ggml, measure
from bench.data import seeded_batches
from bench.tests.small_models import SMALL_MODELS

MODEL = replace(SMALL_MODELS[0], format="mxfp4")


def test_ggmls_blocks_hold_each_element_beside_the_one_sixteen_later():
    down = measure.random_weights(MODEL).down
    blocks = ggml.to_blocks(down, slice(None))
    elements = torch.stack([down.codes & 15, down.codes >> 4], dim=-1).view(*down.scales.shape, 32)
    assert torch.equal(blocks[..., 0], down.scales)
    assert torch.equal(torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], dim=-1), elements)


def test_a_wrong_output_gets_no_time():
    batches = seeded_batches(Cell(MODEL, 3), 1, "cpu")
    expected = reference.layer(measure.random_weights(MODEL), batches)
    wrong = Call(run=lambda _: [], finish=lambda _: 1.1 * expected[0])
    with pytest.raises(reference.WrongOutputError, match="peer at 3 tokens"):
        measure.race({"peer": measure.Entrant(lambda _: wrong, {3: expected})}, batches, seconds=0, probes={})


@pytest.mark.skipif("BLOCKSCALE_GGML" not in os.environ, reason="BLOCKSCALE_GGML is not set")
@pytest.mark.parametrize("model", SMALL_MODELS, ids=lambda model: model.name)
def test_every_contender_is_checked_and_timed(model, monkeypatch):
    monkeypatch.setattr(measure, "CYCLE_BYTES", 1)
    library, gflops = ggml.load(Path(os.environ["BLOCKSCALE_GGML"])), {"bf16": 1, "int8": 2}
    rows = list(measure.measure_model(model, [9], Sources(), library, gflops, seconds=0))
    assert [row["kernel"].endswith("_int8") for row in rows] == [False, True] * (1 if model.format == "mxfp4" else 2)
    for row in rows:
        assert min(row["us"], row["floor_us"], row["rel_error"], *row["peers_us"].values()) > 0
