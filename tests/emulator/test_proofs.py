"""The command on an emulated RTX 50, whose own kernels must pass their test before anything picks them."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

BUILD = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).parents[1]
KERNEL = "sm120_nvfp4_bf16_cooperative128_gather4"
OTHER = "sm120_mxfp8_mxfp8_pingpong64_cpasync"
PROBLEM = ("--operation=grouped_gemm", "--format=nvfp4", "--m=1024", "--n=768", "--k=5120")

# What to replace in the weight-only kernels' PTX, and what `doctor` must then say.
FAULTS = {
    "wrong": (r"mul\.bf16x2", "add.bf16x2", "relative error"),
    "faulting": (r"griddepcontrol\.wait;", "trap;", "failed: a fault"),
    "hanging": (r"griddepcontrol\.wait;", "{ FOREVER: bra FOREVER; }", "did not finish within 20 s"),
}


class Machine:
    def __init__(self, folder):
        self.ptx = shutil.copytree(BUILD / "tests/emulator/120f", folder / "ptx")
        self.cache = folder / "a cache"
        self.environment = {
            "BLOCKSCALE_EMULATED_SM": "120",
            "BLOCKSCALE_EMULATED_PTX": str(self.ptx),
            "BLOCKSCALE_CACHE_DIR": str(self.cache),
        }

    def run(self, *arguments, **environment):
        command = [BUILD / "bin/blockscale_emulated_command", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=self.environment | environment, timeout=900)

    def prove(self, *kernels):
        flags = (f"--kernel={kernel}" for kernel in kernels)
        result = self.run("doctor", "--prove=cuda", "--time-limit=20", "--json", *flags)
        return result.returncode, json.loads(result.stdout)["proofs"]

    def choice(self, **environment):
        """The selected kernel, and why KERNEL cannot run."""
        report = json.loads(self.run("explain", "--json", *PROBLEM, **environment).stdout)
        return report["selected"], next(kernel["reason"] for kernel in report["kernels"] if kernel["name"] == KERNEL)

    def damage(self, old, new):
        path = self.ptx / "sm120_decoded_cu.ptx"
        text, count = re.subn(old, new, path.read_text())
        assert count > 0
        path.write_text(text)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_kernel_is_picked_only_after_it_passes(machine):
    selected, reason = machine.choice()
    assert selected.startswith("sm80_")
    assert "run `blockscale doctor`" in reason
    assert machine.choice(BLOCKSCALE_UNPROVEN_KERNELS="1")[0].startswith("sm120_")
    status, proofs = machine.prove(KERNEL)
    assert (status, proofs["passed"], proofs["failed"]) == (0, [KERNEL], {})
    assert machine.choice() == (KERNEL, "")


def test_a_gpu_that_reports_no_bandwidth_still_has_its_kernels_ranked(machine):
    thor = machine.run("explain", "--json", *PROBLEM, BLOCKSCALE_EMULATED_SM="110", BLOCKSCALE_UNPROVEN_KERNELS="1")
    report = json.loads(thor.stdout)
    costs = {kernel["name"]: kernel["relative_cost"] for kernel in report["kernels"] if kernel["supported"]}
    assert report["selected"] == "sm100_nvfp4_bf16_pair192_gather4"
    assert costs["sm100_nvfp4_bf16_t32_gather4"] > costs[report["selected"]] == 1


def test_a_pass_holds_for_no_other_device_and_not_once_damaged(machine):
    record = Path(machine.prove(KERNEL)[1]["record"])
    assert machine.choice(BLOCKSCALE_EMULATED_SMS="5")[0].startswith("sm80_")
    whole = record.read_text()
    for text in (whole[:-3], whole.replace("driver 1", "driver 2"), "\0" * 99):
        record.write_text(text)
        assert machine.choice()[0].startswith("sm80_")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_is_caught_and_the_portable_one_takes_its_place(machine, fault):
    old, new, told = FAULTS[fault]
    machine.damage(old, new)
    status, proofs = machine.prove(KERNEL, OTHER)
    assert (status, proofs["passed"]) == (1, [OTHER])
    assert told in proofs["failed"][KERNEL]
    selected, reason = machine.choice()
    assert selected.startswith("sm80_")
    assert told in reason


def test_a_cache_that_cannot_be_written_is_told(machine):
    machine.cache.write_text("a file")
    result = machine.run("doctor", "--prove=cuda", f"--kernel={KERNEL}")
    assert result.returncode == 0
    assert "for this process alone" in result.stderr
    result = machine.run("doctor", "--prove=cuda")
    assert result.returncode == 1
    assert re.fullmatch("blockscale: .* stay untested: .* set BLOCKSCALE_CACHE_DIR .*\n", result.stderr)


def test_of_two_processes_that_start_at_once_one_does_the_tests(machine):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: machine.run("doctor", "--prove=cuda", "--json"), range(2)))
    assert sorted("testing" in result.stderr for result in results) == [False, True]
    assert results[0].stdout == results[1].stdout
    proofs = json.loads(results[0].stdout)["proofs"]
    assert (KERNEL in proofs["passed"], proofs["failed"]) == (True, {})


def test_the_command_tests_every_kernel_once_and_then_runs_a_sound_one(machine, tmp_path):
    machine.damage(*FAULTS["wrong"][:2])
    model = tmp_path / "model"
    make_model(model)
    first = machine.run("verify", model, "--device=cuda", "--json")
    assert first.returncode == 0, first.stderr
    assert re.search(r"testing \d+ kernels.*\n.*18 failed", first.stderr)
    assert machine.run("verify", model, "--device=cuda").stderr == ""
    assert machine.choice()[0].startswith("sm80_")


def make_model(folder):
    plain = folder.with_name("plain")
    plain.mkdir()
    names = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
    save_file({name: torch.randn(128, 128).bfloat16() for name in names}, plain / "model.safetensors")
    (plain / "config.json").write_text('{"model_type": "llama", "hidden_act": "silu"}')
    subprocess.run([BUILD / "bin/blockscale", "quantize", plain, folder, "--format=nvfp4"], check=True)
