"""The contenders that also run on a CPU."""

import dataclasses
import os

import blockscale
import pytest
import torch

from bench import contenders, reference
from bench.cases import SWEEP_MODELS, Cell, presets
from bench.contenders.base import Sources
from bench.data import seeded_batches, seeded_weights
from bench.tests import fake_vllm
from bench.tests.small_models import SMALL_MODELS

SOURCES = Sources()


def prepare(name, model):
    weights, batches = seeded_weights(model, "cpu"), seeded_batches(Cell(model, 9), 1, "cpu")
    contender = contenders.find(name, SOURCES)(weights, SOURCES)
    return contender.prepare(batches[0], {}), reference.layer(weights, batches)[0]


@pytest.mark.parametrize("model", SMALL_MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("name", ["blockscale", "blockscale_invariant", "grouped_mm_bf16"])
def test_matches_the_reference(name, model):
    call, expected = prepare(name, model)
    assert reference.checked_error(call.finish(call.run(3)), expected) > 0


@pytest.mark.parametrize("preset", ["gpt-oss-20b", *SWEEP_MODELS])
@pytest.mark.parametrize("name", ["blockscale", "marlin"])
def test_every_kind_of_expert_matches_the_reference(name, preset, monkeypatch):
    fake_vllm.install(monkeypatch)
    model = presets()[preset]
    small = dataclasses.replace(model, experts=3, top_k=min(model.top_k, 2), hidden=128, intermediate=96)
    call, expected = prepare(name, small)
    assert reference.checked_error(call.finish(call.run(3)), expected) > 0


def test_only_the_invariant_contender_has_the_switch_on(monkeypatch):
    seen = []

    def spy(method):
        original = getattr(blockscale.MoE, method)

        def spying(*arguments):
            seen.append(os.environ["BLOCKSCALE_BATCH_INVARIANT"])
            return original(*arguments)

        monkeypatch.setattr(blockscale.MoE, method, spying)

    monkeypatch.setenv("BLOCKSCALE_BATCH_INVARIANT", "0")
    for method in ("set_weights", "kernel", "forward"):
        spy(method)
    for name, value in (("blockscale_invariant", "1"), ("blockscale_invariant_fp8", "1"), ("blockscale", "0")):
        seen.clear()
        prepare(name, SMALL_MODELS[0])[0].run(0)
        assert set(seen) == {value}


def test_the_first_grouped_gemm_is_checked_though_the_second_does_not_read_it():
    call, _ = prepare("grouped_mm_bf16", SMALL_MODELS[0])
    gate_up, down = call.run(0)
    with pytest.raises(reference.WrongOutputError):
        call.finish([torch.zeros_like(gate_up), down])
