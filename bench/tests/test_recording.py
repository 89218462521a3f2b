"""The smaller benchmarks, on the CPU: each measures, writes its rows, and the report can show them."""

import argparse

import pytest
import torch
from safetensors.torch import save_file

from bench import (
    checkpoint_tools,
    command,
    expert_kinds,
    float_scales,
    host_time,
    portable,
    recording,
    reference,
    scale_search,
)
from bench.cases import Model
from bench.pytorch import host_time as python_host_time
from bench.report import calls, checkpoints
from bench.results import Results, read_json

PLAIN = Model("plain", 6, 2, 128, 64, "mxfp4")


@pytest.fixture
def recorded(tmp_path):
    def record(rows, **options):
        recording.record(rows, "cpu", argparse.Namespace(output=tmp_path / "cpu.json", commit="abc"), **options)
        return read_json(tmp_path / "cpu.json")

    return record


def test_a_replaced_suite_goes_whole_and_the_others_stay(recorded):
    recorded([{"suite": "a", "case": "old"}, {"suite": "b", "case": "kept"}])
    rows = recorded([{"suite": "a", "case": "new"}], replacing=["a"])["rows"]
    assert [row["case"] for row in rows] == ["kept", "new"]
    assert {(row["commit"], row["device"]) for row in rows} == {("abc", command.device_name("cpu"))}


def test_another_cpu_takes_over_the_file_only_with_the_rows_that_name_no_device(recorded, tmp_path):
    path = tmp_path / "cpu.json"
    Results(path, {"device": "one"}).put({"suite": "moe", "case": "first"})
    recorded([{"suite": "perplexity", "case": "kept"}])
    with pytest.raises(ValueError, match="holds results for one"):
        Results(path, {"device": "another"})
    Results(path, {"device": "another"}, replacing=["moe"]).put({"suite": "moe", "case": "second"})
    assert [row["case"] for row in read_json(path)["rows"]] == ["kept", "second"]


def test_host_times(recorded):
    table = calls.host_time(
        recorded([*host_time.measured_rows(PLAIN, [2], "cpu"), *python_host_time.measured_rows("cpu")])
    )
    assert "| `blockscale_moe_run` | 2 |" in table
    assert "| `MoE` | 1 |" in table


def test_the_c_loop_gets_no_time_for_a_wrong_output():
    with pytest.raises(reference.WrongOutputError):  # It leaves out the biases.
        list(host_time.measured_rows(Model("biased", 6, 2, 128, 64, "mxfp4", has_bias=True), [2], "cpu"))


def test_the_portable_kernel_stands_beside_the_fastest_other(recorded):
    flags = ["--operation=gemm", "--device=cpu", "--n=256", "--k=256", "--profiling-iterations=3"]
    results = recorded([portable.measured_row("nvfp4/256x256", flags, 16, portable="cpu_portable")])
    (row,) = results["rows"]
    assert row["kernel"] == "cpu_portable"
    assert list(row["peers_us"]) == ["tuned"]
    assert "| `nvfp4/256x256` | 16 |" in calls.portable(results)


def test_cublas_is_not_taken_for_the_gpus_own_kernel(monkeypatch):
    same = {"size": 16, "activations": "bf16", "floor_us": 1.0, "rel_error": 0.0}
    timed = [("blockscale", "sm80_t16", 9.0), ("blockscale", "sm90_skinny", 5.0), ("cuBLAS", "cublasGemmEx", 4.0)]
    rows = [same | {"provider": provider, "kernel": kernel, "us": us} for provider, kernel, us in timed]
    monkeypatch.setattr(command, "report", lambda *_: {"rows": rows})
    assert portable.measured_row("nvfp4/256x256", [], 16)["peers_us"] == {"tuned": 5.0, "cublas_bf16": 4.0}


def test_an_expert_without_a_gate_stands_beside_a_swiglu_with_as_many_weights(recorded):
    (nano,) = (row for row in command.report("models")["models"] if row["name"] == "nemotron-3-nano")
    flags, weights = expert_kinds.swiglu_twin(nano)
    assert flags[-1] == "--n=1216"
    assert 3 * 1216 * weights == pytest.approx(2 * 1856)
    on_cpu = ["--device=cpu", "--profiling-iterations=1"]
    results = recorded(expert_kinds.measured_rows(nano | {"experts": 6}, on_cpu, [1], rounds=1))
    assert "| `nemotron-3-nano` | 1 |" in calls.expert_kinds(results)


def test_float_scales(recorded):
    results = recorded(float_scales.measured_rows(256, [1, 4], ["--device=cpu", "--profiling-iterations=1"]))
    assert "| 4x256x256 |" in calls.float_scales(results)


def test_the_scale_search(recorded, tmp_path):
    torch.manual_seed(0)
    save_file({"layer.weight": torch.randn(32, 64)}, tmp_path / "tiny.safetensors")
    results = recorded(scale_search.measured_rows(tmp_path / "tiny.safetensors", "tiny"))
    assert 0 < results["rows"][0]["rel_error"] < results["rows"][0]["absmax_rel_error"]
    assert "| tiny | MXFP8 |" in checkpoints.scale_search(results)


def test_the_refusals_at_the_limits(recorded, tmp_path):
    results = recorded(checkpoint_tools.limits(checkpoint_tools.Bench(command.path(), tmp_path, rounds=1)))
    assert "the slowest of 8 |" in checkpoints.tools(results)
