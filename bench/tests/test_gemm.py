"""The GEMM benchmark on the CPU, with a burst that is run once and not timed."""

import pytest

from bench import measure
from bench.gemm import contenders
from bench.gemm import measure as gemm_measure
from bench.gemm.__main__ import measured_row
from bench.gemm.cases import GEMMS, Gemm
from bench.worker import WorkerError

SMALL = [Gemm("mxfp4", 1, 64, 128), Gemm("mxfp8", 5, 64, 128), Gemm("nvfp4", 8, 64, 128, groups=3)]


class CpuWorker:
    def call(self, function, *args):
        try:
            return 18.0 if function is measure.time_read else function(*args, device="cpu")
        except Exception as error:
            raise WorkerError(repr(error)) from None


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(gemm_measure, "start_cuda", lambda: None)
    monkeypatch.setattr(gemm_measure, "time_burst", lambda call, calls, _: (20.0, list(map(call, range(calls)))))


@pytest.mark.parametrize("gemm", SMALL, ids=str)
def test_every_copy_of_both_contenders_matches_the_reference(gemm):
    row = measured_row(CpuWorker(), gemm, tflops=800)
    assert row["not_measured"] == {}
    assert (row["us"], row["floor_us"], row["peers_us"]) == (20.0, 18.0, {gemm.peer: 20.0})
    assert row["kernel"]
    assert 0 < row["rel_error"] < 5e-3


@pytest.mark.parametrize("gemm", SMALL, ids=str)
def test_the_peer_is_measured_though_we_fail(gemm, monkeypatch):
    monkeypatch.setattr(contenders, "host_matrices", lambda _: [])
    row = measured_row(CpuWorker(), gemm, tflops=800)
    assert (row["us"], list(row["not_measured"]), row["peers_us"]) == (None, ["blockscale"], {gemm.peer: 20.0})


def test_sizes():
    grouped = GEMMS["nvfp4/10x768x5120@1024"]
    assert (grouped.flops, grouped.weight_bytes) == (20 * 1024 * 768 * 5120, 10 * 768 * 320 * 9)
    assert GEMMS["mxfp8/8192x8192@1"].weight_bytes == 8192 * 256 * 33
