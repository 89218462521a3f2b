import json
import math
import os
import time
from functools import partial

import pytest
import torch

from bench import entries, measure, search, timing
from bench.cases import Cell, models
from bench.contenders import FP8_PEER, NAMES
from bench.contenders.base import Sources, Variant
from bench.results import Results, SavedSettings, device_label
from bench.runner import Runner
from bench.worker import Worker, WorkerError, run_in_parallel

CELL = Cell(models()["gpt-oss-20b"], 1)
HEADER = {"device": "NVIDIA H100", "commit": "abc"}


def test_a_worker_outlives_an_exception_and_is_replaced_after_a_crash():
    with Worker(timeout_s=120) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(math.sqrt, -1)
        assert worker.call(os.getpid) == first
        with pytest.raises(WorkerError, match="died with status 3"):
            worker.call(os._exit, 3)
        assert worker.call(os.getpid) != first


def draw():
    return torch.rand(1, device="cuda").item()


def break_a_capture():
    with torch.cuda.stream(torch.cuda.Stream()):
        timing._capture(lambda _: draw(), 1)  # A capture cannot wait for a value.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_a_broken_capture_costs_only_its_own_measurement():
    with Worker(timeout_s=120) as worker:
        with pytest.raises(WorkerError, match="capture"):
            worker.call(break_a_capture)
        assert 0 <= worker.call(draw) < 1


def test_a_worker_that_hangs_is_given_up():
    with Worker(timeout_s=0.1) as worker, pytest.raises(WorkerError, match="no answer"):
        worker.call(time.sleep, 600)


def test_parallel_jobs_fail_alone(tmp_path):
    jobs = [partial(os._exit, 1), (tmp_path / "a").touch, (tmp_path / "b").touch]
    assert [error is None for error in run_in_parallel(jobs, workers=2, timeout_s=120)] == [False, True, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_the_search_joins_the_best_of_each_step():
    def time_us(settings):
        return (
            settings["base"] + abs(settings.get("a", 0) - 2) + {None: 1, "bad": math.inf, "good": 0}[settings.get("b")]
        )

    variants = [Variant({"base": 1}), Variant({"base": 3}, {"a": [1, 2, 3], "b": ["good", "bad"]})]
    assert search.fastest(variants, time_us) == {"base": 3, "a": 2, "b": "good"}
    assert search.fastest(variants, lambda _: math.inf) is None


class FakeWorker:
    """Humming is missing, the BF16 GEMM is wrong, and triton_kernels refuses its saved settings."""

    def call(self, function, *args):
        if function is measure.time_read:
            return 18.0
        if args[0] == "humming":
            raise WorkerError("no module")
        if function is measure.describe_contender:
            return "1.0", "everything"
        if args[0] == "grouped_mm_bf16" or args[2]:
            raise WorkerError("wrong output")
        return measure.Measurement({"blockscale": 20.0, "triton_kernels": 45.0}[args[0]], 0.003, "sm90")


def test_failed_peers_are_recorded_and_the_rest_is_measured(tmp_path):
    SavedSettings(tmp_path / "settings.json").put("triton_kernels", CELL, {"stale": True})
    saved = SavedSettings(tmp_path / "settings.json")
    assert saved.get("triton_kernels", CELL) == {"stale": True}
    names = [name for name in NAMES if name != "marlin"]
    runner = Runner(FakeWorker(), Sources(), [entries.Entry(CELL)], names, saved, verbose=False)
    runner.describe_contenders()
    runner.measure(Results(tmp_path / "h100.json", HEADER), tflops={"bf16": 800}, commit="abc")
    [row] = json.loads((tmp_path / "h100.json").read_text())["rows"]
    assert (row["suite"], row["case"], row["size"], row["activations"]) == ("moe", "gpt-oss-20b", 1, "bf16")
    assert (row["us"], row["floor_us"], row["kernel"], row["experts_used"]) == (20.0, 18.0, "sm90", 4)
    assert (row["peers_us"], row["peers_settings"]) == ({"triton_kernels": 45.0}, {"triton_kernels": {}})
    assert row["not_measured"] == {"humming": "no module", "grouped_mm_bf16": "wrong output"}


class CountingWorker:
    """The nth timing takes n microseconds, but Humming's indexed GEMM is slow."""

    def __init__(self):
        self.timed = []

    def call(self, function, *args):
        if function is measure.time_read:
            return 18.0
        name, cell, settings = args[:3]
        self.timed.append(f"{name} {cell}")
        return measure.Measurement(99 if settings.get("gemm_type") == "indexed" else len(self.timed), 0.003, name)


def test_rows_share_their_peers_and_each_contender_does_a_model_in_one_go(tmp_path):
    texts = ("gpt-oss-20b@4096", "qwen3-30b/hot@3", "gpt-oss-20b@4096:fp8", "gpt-oss-20b@4096:invariant")
    wanted = entries.merged(entry for text in texts for entry in entries.parse(text))
    worker, saved = CountingWorker(), SavedSettings(tmp_path / "settings.json")
    runner = Runner(worker, Sources(), wanted, ["blockscale", "humming", FP8_PEER], saved, verbose=False)
    bf16, fp8, other = runner.measure(Results(tmp_path / "h100.json", HEADER), {"bf16": 800, "fp8": 1600}, "abc")
    names = ("blockscale", "humming", "humming", "blockscale_invariant", "blockscale_fp8", FP8_PEER, FP8_PEER)
    assert worker.timed[:7] == [f"{name} gpt-oss-20b@4096" for name in names]
    assert (bf16["us"], bf16["peers_us"], bf16["batch_invariant"]["us"]) == (1, {"humming": 3}, 4)
    assert (fp8["activations"], fp8["us"], fp8["peers_us"]) == ("fp8", 5, {"humming": 3, FP8_PEER: 7})
    assert fp8["floor_us"] == pytest.approx(bf16["floor_us"] / 2, abs=0.01)
    assert (other["case"], other["not_measured"]) == ("qwen3-30b/hot", {})


@pytest.mark.parametrize(
    ("text", "timed"),
    [
        ("qwen3-30b@1:fp8", ["blockscale_fp8", "triton_kernels", "humming", "marlin", "grouped_mm_bf16"]),
        ("minimax-m3@1", ["blockscale", "humming", "marlin", "grouped_mm_bf16"]),
        ("gemma-4-26b@1", ["blockscale", "humming", "marlin"]),
    ],
)
def test_a_row_has_only_the_peers_that_can_run_it(text, timed):
    assert list(entries.parse(text)[0].contenders([*NAMES, FP8_PEER]).values()) == timed


def test_a_list_of_cells_may_name_the_table_and_many_token_counts():
    assert [str(entry.cell) for entry in entries.parse("table/zipf@1,37")[-2:]] == [
        "dsv3-tp8/zipf@1",
        "dsv3-tp8/zipf@37",
    ]


@pytest.mark.parametrize("text", ["llama@1", "qwen3-30b", "qwen3-30b@0", "qwen3-30b/cold@1", "minimax-m3@1:fp8"])
def test_a_bad_cell_is_named(text):
    with pytest.raises(ValueError, match=text):
        entries.parse(text)


def test_a_run_without_a_peer_keeps_its_version(tmp_path):
    path, row = tmp_path / "h100.json", {"suite": "moe", "case": "a", "size": 1, "activations": "bf16"}
    Results(path, HEADER | {"versions": {"blockscale": "1", "humming": "1"}}).put(row)
    Results(path, HEADER | {"versions": {"blockscale": "2"}}).put(row)
    assert json.loads(path.read_text())["versions"] == {"blockscale": "2", "humming": "1"}


def test_a_run_replaces_its_own_rows_and_keeps_the_others(tmp_path):
    path = tmp_path / "h100.json"
    rows = [{"suite": suite, "case": "a", "size": 1, "activations": "bf16", "old": 1} for suite in ("moe", "gemm")]
    path.write_text(json.dumps(HEADER | {"rows": rows}))
    new = {"suite": "moe", "case": "a", "size": 1, "activations": "bf16", "us": 2}
    Results(path, HEADER).put(new)
    assert json.loads(path.read_text()) == HEADER | {"rows": [new, rows[1]]}
    with pytest.raises(ValueError, match="holds results for NVIDIA H100"):
        Results(path, {"device": "NVIDIA H200"})


def test_device_labels():
    assert [device_label(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA Thor")] == ["h100", "nvidia-thor"]
