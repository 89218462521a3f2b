"""The contenders that also run on a CPU."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from bench import contenders, host_time, reference
from bench.cases import Cell
from bench.contenders import c_api
from bench.contenders.base import Sources
from bench.data import seeded_batches, seeded_weights
from bench.tests.small_models import SMALL_MODELS

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Sources(ROOT / "build/lib/libblockscale.so")


def prepare(name, model):
    weights, batches = seeded_weights(model, "cpu"), seeded_batches(Cell(model, 9), 1, "cpu")
    contender = contenders.find(name, SOURCES)(weights, SOURCES)
    return contender.prepare(batches[0], {}), reference.layer(weights, batches)[0]


@pytest.mark.parametrize("model", SMALL_MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("name", ["blockscale", "blockscale_invariant", "grouped_mm_bf16"])
def test_matches_the_reference(name, model):
    if name.startswith("blockscale") and not SOURCES.library.exists():
        pytest.skip("the library is not built")
    call, expected = prepare(name, model)
    assert reference.checked_error(call.finish(call.run(3)), expected) > 0


def test_host_time_is_measured_on_calls_whose_output_is_checked():
    if not SOURCES.library.exists():
        pytest.skip("the library is not built")
    times = host_time.measure(SMALL_MODELS[0], [2], SOURCES.library, "cpu")
    assert list(times) == [2]
    assert times[2] > 0


def test_the_first_grouped_gemm_is_checked_though_the_second_does_not_read_it():
    call, _ = prepare("grouped_mm_bf16", SMALL_MODELS[0])
    gate_up, down = call.run(0)
    with pytest.raises(reference.WrongOutputError):
        call.finish([torch.zeros_like(gate_up), down])


def test_the_structs_are_the_headers():
    lines = ["#include <blockscale/blockscale.h>"]
    structs = (c_api.Matrix, c_api.Linear, c_api.Expert, c_api.MoeDesc, c_api.MoeArgs, c_api.GemmDesc, c_api.GemmArgs)
    names = ("matrix", "linear", "expert", "moe_desc", "moe_args", "gemm_desc", "gemm_args")
    for struct, name in zip(structs, names, strict=True):
        lines.append(f"static_assert(sizeof(blockscale_{name}) >= {ctypes.sizeof(struct)});")  # Fields get appended.
        for field, _ in struct._fields_:
            lines.append(f"static_assert(offsetof(blockscale_{name}, {field}) == {getattr(struct, field).offset});")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", ROOT / "include", "-x", "c++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stderr
