"""The GEMM benchmark on the CPU, with a burst that is run once and not timed."""

import json

import pytest

from bench import measure, timing
from bench.gemm import __main__ as main
from bench.gemm import cases, ours
from bench.gemm import measure as gemm_measure
from bench.gemm.bf16 import Bf16
from bench.gemm.cases import GEMMS, SWEEP, SWEEP_SHAPES, Gemm
from bench.gemm.runner import Runner
from bench.report import sweeps
from bench.results import SavedSettings
from bench.tests import fake_vllm
from bench.worker import WorkerError

SMALL = [Gemm("mxfp4", 1, 64, 128), Gemm("mxfp8", 5, 64, 128), Gemm("nvfp4", 8, 64, 128, groups=3)]
STAND_INS = {
    gemm_measure.time_read: (18.0, 19.0),
    measure.describe_machine: ("NVIDIA H200", {}),
    measure.tflops: 800,
}


class CpuWorker:
    def call(self, function, *args):
        try:
            if function in STAND_INS:
                return STAND_INS[function]
            return function(*args, device="cpu") if function is gemm_measure.time_gemm else function(*args)
        except Exception as error:
            raise WorkerError(repr(error)) from None


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def timer(us):
        return lambda call, calls, *_, **__: (us, list(map(call, range(calls))))

    monkeypatch.setattr(gemm_measure, "start_cuda", lambda: None)
    monkeypatch.setattr(gemm_measure, "_resident", {})
    monkeypatch.setattr(gemm_measure, "time_burst", timer(20.0))
    monkeypatch.setattr(gemm_measure, "time_after_kernel", timer(21.0))
    monkeypatch.setattr(timing.Pace, "copies", lambda *_: 6)
    fake_vllm.install(monkeypatch)


@pytest.fixture
def saved(tmp_path):
    return SavedSettings(tmp_path / "settings.json")


def measured_row(gemm, saved, names=("blockscale", "cublas_bf16"), **options):
    return Runner(CpuWorker(), names, timing.SWEEP, saved, **options).row(gemm, tflops=800)


@pytest.mark.parametrize("gemm", SMALL, ids=str)
def test_every_copy_of_both_contenders_matches_the_reference(gemm, saved):
    row, peer = measured_row(gemm, saved), "grouped_mm_bf16" if gemm.groups > 1 else "cublas_bf16"
    assert row["not_measured"] == {}
    assert (row["us"], row["floor_us"], row["peers_us"]) == (20.0, 18.0, {peer: 20.0})
    assert row["after_kernel"] == {"us": 21.0, "floor_us": 19.0, "peers_us": {peer: 21.0}}
    assert row["kernel"]
    assert 0 < row["rel_error"] < 5e-3


@pytest.mark.parametrize("gemm", SMALL, ids=str)
def test_the_peer_is_measured_though_we_fail(gemm, saved, monkeypatch):
    monkeypatch.setattr(ours, "matrices", lambda _: [])
    row = measured_row(gemm, saved)
    assert (row["us"], list(row["not_measured"]), list(row["peers_us"].values())) == (None, ["blockscale"], [20.0])


@pytest.mark.parametrize("timer", ["time_burst", "time_after_kernel"])
def test_one_wrong_output_in_either_burst_costs_both_times(timer, saved, monkeypatch):
    def spoiling(call, calls, *_, **__):
        outputs = list(map(call, range(calls)))
        outputs[-1][0].mul_(1.02)
        return 20.0, outputs

    monkeypatch.setattr(gemm_measure, timer, spoiling)
    row = measured_row(SMALL[1], saved)
    assert (row["us"], row["after_kernel"]["us"]) == (None, None)
    assert "WrongOutputError" in row["not_measured"]["blockscale"]


@pytest.mark.parametrize("text", ["nvfp4/64x128@3", "mxfp4/128x64@1", "mxfp8/64x256@5", "nvfp4/100x80@2"])
def test_marlin_is_given_what_its_kernel_reads(text, saved):
    assert measured_row(cases.parse(text), saved, ["marlin"])["peers_rel_error"]["marlin"] < 5e-3


def test_a_search_saves_the_fastest_settings_that_work_and_a_later_run_tries_them(saved, monkeypatch):
    def time_gemm(name, gemm, settings, *_, device):
        return measure.Measurement(settings["us"] if settings else 30.0, 1e-3, None)

    monkeypatch.setattr(gemm_measure, "time_gemm", time_gemm)
    monkeypatch.setitem(gemm_measure._CLASSES, "humming", "bf16.Bf16")
    monkeypatch.setattr(Bf16, "choices", lambda _, searching: [{}, *[{"fails": 1}, {"us": 25.0}] * searching])
    for searching, us in ((False, 30.0), (True, 25.0), (False, 25.0)):
        assert measured_row(SMALL[0], saved, ["humming"], searching=searching)["peers_us"] == {"humming": us}


def test_a_portable_kernel_is_forced_on_its_own_packing(saved, monkeypatch):
    monkeypatch.setattr(ours, "_portable_choice", lambda _: "cpu_portable")
    row = measured_row(SMALL[0], saved, ["blockscale", "blockscale_portable"])
    assert (row["portable"]["kernel"], row["after_kernel"]["portable"]) == ("cpu_portable", {"us": 21.0})


def test_a_sweep_goes_from_the_flags_to_the_report_though_a_peer_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(gemm_measure._CLASSES, "humming", "absent.Humming")
    monkeypatch.setattr(ours, "_portable_choice", lambda _: "cpu_portable")
    flags = ["--sweep", "--shapes", "llama-3-8b/tp8/o", "--m", "1", "32", f"--output={tmp_path / 'h200.json'}"]
    assert main.run(main.parse_arguments(flags), CpuWorker(), pool=None) == 0
    text = sweeps.dense(json.loads((tmp_path / "h200.json").read_text()))
    assert "| speed over Marlin | 1.00 | 1.00 | n/a |" in text
    assert "| the portable kernels' speed over Marlin | 1.00 | 1.00 | n/a |" in text
    assert "- Humming has no time in 2 of 2 cells: ModuleNotFoundError" in text


@pytest.mark.parametrize(
    "flags", ["--m 1", "--sweep --m 0", "--sweep --shapes llama", "--sweep --shapes 64x100", "--cases nvfp4/64@1"]
)
def test_bad_flags_are_refused_before_anything_runs(flags):
    with pytest.raises(SystemExit):
        main.parse_arguments(flags.split())


def test_the_sweep_has_the_models_shapes():
    assert (len(set(SWEEP_SHAPES.values())), len(SWEEP)) == (24, 216)
    assert cases.parse_shapes("qwen3-32b/whole") == [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)]
    assert cases.parse_shapes("tp8/qkv") == [(768, 4096), (1280, 5120), (1280, 8192)]
    assert all(cases.parse(text) == gemm for text, gemm in GEMMS.items())


def test_every_burst_is_too_long_for_l2(monkeypatch):
    monkeypatch.undo()
    for gemm in SWEEP:
        own_bytes = gemm.weight_bytes + gemm.output_bytes
        assert timing.SWEEP.copies(gemm.traffic_bytes, own_bytes, gemm.flops) * own_bytes >= timing.COLD_BYTES


def test_sizes():
    grouped = GEMMS["nvfp4/10x768x5120@1024"]
    assert (grouped.flops, grouped.weight_bytes) == (20 * 1024 * 768 * 5120, 10 * 768 * 320 * 9)
    assert GEMMS["mxfp8/8192x8192@1"].weight_bytes == 8192 * 256 * 33
