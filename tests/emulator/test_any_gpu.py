"""The command on emulated GPUs that have no machine code in the build, or that allow only small clusters."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).parents[1]
COMMAND = BUILD / "bin/blockscale_emulated_command"
TESTS = BUILD / "bin/blockscale_emulated_tests"
LAYER = ("--operation=moe", "--model=gpt-oss-20b", "--tokens=1")
# Three chained launches, and a norm whose widest rows take clusters of 8 and 16.
SMALL_LAYER = "*MoeExperts.ComputesPlainAndClampedSwiglu/Gpu_sm80_mxfp4_bf16_t16_with_mxfp4_bf16"
WIDE_NORM = "*FusedNorm.EvaluatesAsItTrainsAtEveryWidth/Gpu_cuda_norm_bf16_*"


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)


def explain(**environment):
    return json.loads(run(COMMAND, "explain", "--json", *LAYER, **environment).stdout)


def passes(tests, **environment):
    result = run(TESTS, f"--gtest_filter={tests}", **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[       OK ]" in result.stdout


@pytest.mark.parametrize("sm", [87, 101, 130])
def test_a_gpu_without_a_target_runs_the_portable_kernels(sm):
    report = explain(BLOCKSCALE_EMULATED_SM=str(sm))
    assert (report["arch"], report["target"], report["evidence"]) == (sm, "ptx", "compiled only")
    assert report["selected"].startswith("sm80_")
    passes(SMALL_LAYER, BLOCKSCALE_EMULATED_SM=str(sm))


def test_a_gpu_older_than_ampere_is_refused():
    result = run(COMMAND, "explain", *LAYER, BLOCKSCALE_EMULATED_SM="75")
    assert result.returncode == 1
    assert "is sm_75; blockscale needs sm_80 or later" in result.stderr


def test_hopper_runs_the_ptx_when_the_driver_is_told_to():
    assert explain()["selected"].startswith("sm90_")
    assert explain(CUDA_FORCE_PTX_JIT="1")["selected"].startswith("sm80_")
    passes(SMALL_LAYER, CUDA_FORCE_PTX_JIT="1")


def test_no_kernel_starts_early_when_the_driver_takes_the_ptx_unasked():
    assert explain()["target"] == "90a"
    passes(SMALL_LAYER, BLOCKSCALE_EMULATED_PTX=str(BUILD / "tests/emulator/80"))


def test_kernels_with_large_clusters_need_a_gpu_that_allows_them():
    def reasons(ctas):
        report = json.loads(
            run(COMMAND, "explain", "--json", "--operation=block_scaled_gemm", BLOCKSCALE_EMULATED_CLUSTER=ctas).stdout
        )
        kernels = report["kernels"] + explain(BLOCKSCALE_EMULATED_CLUSTER=ctas)["kernels"]
        reason = {kernel["name"]: kernel["reason"] for kernel in kernels}
        return [reason[name].partition(",")[0] for name in ("sm90_mxfp4_bf16_few", "sm90_matmul")]

    assert reasons("8") == ["", ""]
    assert reasons("7") == ["needs clusters", ""]
    assert reasons("1") == ["needs clusters", "needs multicast"]


def test_the_norm_does_without_clusters_that_do_not_fit():
    passes(WIDE_NORM, BLOCKSCALE_EMULATED_CLUSTER="4")


@pytest.mark.skipif(Path("/proc/driver/nvidia/version").exists(), reason="this system tells the driver's version")
def test_a_record_does_not_outlive_a_driver_that_tells_no_version(tmp_path):
    """As on WSL. The emulated driver's library is the command itself."""
    command = shutil.copy(COMMAND, tmp_path)

    def record():
        result = run(command, "doctor", "--prove=cuda", "--json", BLOCKSCALE_CACHE_DIR=str(tmp_path))
        return json.loads(result.stdout)["proofs"]["record"]

    before = record()
    assert record() == before
    os.utime(command, (0, 0))
    assert record() != before
