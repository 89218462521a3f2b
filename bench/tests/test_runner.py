import json
import math
import os
import time
from functools import partial
from pathlib import Path

import pytest

from bench import measure, search
from bench.cases import MODELS, Cell
from bench.contenders import NAMES
from bench.contenders.base import Sources, Variant
from bench.results import Results, SavedSettings, device_label
from bench.runner import Runner
from bench.worker import Worker, WorkerError, run_in_parallel

CELL = Cell(MODELS["gpt-oss-20b"], 1)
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
    runner = Runner(FakeWorker(), Sources(Path()), [CELL], NAMES, saved, verbose=False)
    runner.describe_contenders()
    runner.measure(Results(tmp_path / "h100.json", HEADER), tflops=800, commit="abc")
    [row] = json.loads((tmp_path / "h100.json").read_text())["rows"]
    assert (row["suite"], row["case"], row["size"], row["activations"]) == ("moe", "gpt-oss-20b", 1, "bf16")
    assert (row["us"], row["floor_us"], row["kernel"], row["experts_used"]) == (20.0, 18.0, "sm90", 4)
    assert (row["peers_us"], row["peers_settings"]) == ({"triton_kernels": 45.0}, {"triton_kernels": {}})
    assert row["not_measured"] == {"humming": "no module", "grouped_mm_bf16": "wrong output"}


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
