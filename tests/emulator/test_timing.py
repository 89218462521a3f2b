"""The first use of an emulated RTX 30 times its kernels. The emulator's clock counts instructions."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

COMMAND = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).with_name("blockscale_emulated_command")
STEADY, SHARED = "1", "2"


def run(cache, *arguments, status=0, **environment):
    machine = {"BLOCKSCALE_EMULATED_SM": "86", "BLOCKSCALE_EMULATED_SMS": "2", "BLOCKSCALE_CACHE_DIR": str(cache)}
    result = subprocess.run(
        [COMMAND, *arguments], capture_output=True, text=True, env=machine | environment, timeout=900
    )
    assert result.returncode == status, result.stderr
    return result


def first_use(cache, clock, **environment):
    flags = "--prove=cuda", "--json", "--time-limit=10"
    result = run(cache, "doctor", *flags, BLOCKSCALE_EMULATED_CLOCK=clock, **environment)
    return json.loads(result.stdout)["timings"], result.stderr


def costs(cache, **environment):
    report = json.loads(run(cache, "explain", "--json", "--operation=moe", "--model=qwen3-30b", **environment).stdout)
    return [kernel["relative_cost"] for kernel in report["kernels"] if kernel["name"].startswith("sm80_nvfp4_bf16_t")]


@pytest.fixture(scope="module")
def defaults(tmp_path_factory):
    """The kernels' costs on a GPU that was shared, where they passed their tests but were not timed."""
    cache = tmp_path_factory.mktemp("shared")
    timings, told = first_use(cache, SHARED)
    assert (timings["stopped"], timings["times"], timings["rates"]) == ("the GPU was busy with other work", [], [])
    assert "keep their default rates, since the GPU was busy" in told
    assert first_use(cache, STEADY) == (timings, ""), "it is tried only once"
    return costs(cache)


def test_the_times_sway_the_choice_unless_they_are_damaged(tmp_path, defaults):
    timings, told = first_use(tmp_path, STEADY)
    assert "timing the kernels on an emulated GPU, for at most 20 s" in told
    assert timings["stopped"] in (None, "the time ran out")
    layers = {row["kernel"] for row in timings["times"] if row["operation"] == "moe" and "nvfp4_bf16" in row["kernel"]}
    assert layers >= {f"sm80_nvfp4_bf16_{schedule}" for schedule in ("few", "t16", "t64", "t128")}
    assert min(timings["floors"]["dram_gb_per_s"], timings["floors"]["tflops"]["bf16"]) > 0
    assert first_use(tmp_path, STEADY) == (timings, "")
    assert costs(tmp_path) != defaults

    invariant = costs(tmp_path, BLOCKSCALE_BATCH_INVARIANT="1")
    (record,) = tmp_path.glob("*.json")
    whole = record.read_text()
    for text in (whole[:-9], whole.replace('"launch_us":', '"launch_us":-'), whole.replace("driver 1", "driver 2"), ""):
        record.write_text(text)
        assert costs(tmp_path) == defaults
    assert costs(tmp_path, BLOCKSCALE_BATCH_INVARIANT="1") == invariant


def test_a_batch_invariant_process_tests_and_times_every_kernel(tmp_path):
    timings, told = first_use(tmp_path, STEADY, BLOCKSCALE_BATCH_INVARIANT="1")
    assert "failed" not in told
    assert "sm80_nvfp4_bf16_few" in {row["kernel"] for row in timings["times"]}


def test_a_kernel_that_is_wrong_only_when_it_is_timed_is_not_used(tmp_path):
    kernel = "sm80_nvfp4_bf16_few"
    run(tmp_path, "doctor", "--prove=cuda", f"--kernel={kernel}")
    ptx = shutil.copytree(COMMAND.parents[1] / "tests/emulator/80", tmp_path / "ptx")
    damaged = ptx / "sm80_few_tokens_cu.ptx"
    damaged.write_text(damaged.read_text().replace("ex2.approx.ftz.f32", "mov.b32"))
    flags = "--prove=cuda", "--json", "--time-limit=10"
    result = run(tmp_path, "doctor", *flags, status=1, BLOCKSCALE_EMULATED_CLOCK=STEADY, BLOCKSCALE_EMULATED_PTX=ptx)
    report = json.loads(result.stdout)
    assert "from the first kernel" in report["proofs"]["failed"][kernel]
    timed = {row["kernel"] for row in report["timings"]["times"]}
    assert ("sm80_nvfp4_bf16_t16" in timed, kernel in timed) == (True, False)


def test_a_blackwell_has_a_floor_for_each_of_its_mmas(tmp_path):
    timings, _ = first_use(tmp_path, STEADY, BLOCKSCALE_EMULATED_SM="120", BLOCKSCALE_EMULATED_SMS="1")
    tflops = timings["floors"]["tflops"]
    assert tflops.keys() == {"bf16", "nvfp4", "mxfp4", "mxfp8"}
    assert tflops["nvfp4"] == pytest.approx(2 * tflops["mxfp8"], rel=0.01), "every probe takes the same time here"


@pytest.mark.parametrize("environment", [{"BLOCKSCALE_EMULATED_SM": "90"}, {"BLOCKSCALE_UNPROVEN_KERNELS": "1"}])
def test_a_measured_gpu_is_not_timed_and_nor_is_one_whose_test_is_skipped(tmp_path, environment):
    assert first_use(tmp_path, STEADY, **environment) == (None, "")
