"""The tool that fits Hopper's cost models, on runs that are made up from the models' own estimates."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from command import COMMAND, blockscale

FIT = COMMAND.with_name("blockscale_fit")
COSTS = Path(__file__).parents[2] / "src/kernels/sm90/costs.h"
H100 = {"device": "H100", "sm": 90, "sms": 132, "clock_mhz": 1980, "dram_bytes_per_us": 3.35e6, "l2_bytes": 50 << 20}

pytestmark = pytest.mark.skipif("90a" not in blockscale("doctor")["targets"], reason="this build has no sm_90a code")


def tool(*arguments, **options):
    return subprocess.run([FIT, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def lines_of(*arguments):
    result = tool(*arguments)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def constants(path):
    return {name: float(value) for name, value in re.findall(r"double (\w+) = ([^;]+);", path.read_text())}


def run_where_few_is_slower(path, extra_us):
    samples = [H100]
    for model, (experts, top_k, hidden, width) in {
        "qwen3-30b": (128, 8, 2048, 768),
        "dsv3-tp8": (256, 8, 7168, 256),
    }.items():
        for tokens in (1, 2, 3, 4):
            problem = {"operation": "moe", "format": "nvfp4", "activations": "as-given", "m": tokens, "n": width}
            problem |= {"k": hidden, "groups": experts, "top_k": top_k, "tile_slots": 0, "cluster_ctas": 0}
            report = blockscale("explain", "--arch=90", "--operation=moe", f"--model={model}", f"--tokens={tokens}")
            samples += [
                problem | {"kernel": one["name"], "us": one["estimate_us"] + extra_us * one["name"].endswith("_few")}
                for one in report["kernels"]
                if one["estimate_us"]
            ]
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def test_problems_follow_their_seed():
    first = lines_of("problems", "--seed", 3, "--count", 40)
    assert first == lines_of("problems", "--seed", 3, "--count", 40) != lines_of("problems", "--seed", 4, "--count", 40)
    assert [problem["operation"] for problem in first] == ["gemm", "moe"] * 20


def test_a_fit_mends_the_choices_and_changes_only_numbers(tmp_path):
    assert lines_of("check", run_where_few_is_slower(tmp_path / "same.jsonl", 0))[0]["worst"] == 1
    run = run_where_few_is_slower(tmp_path / "slower.jsonl", 20)
    (before,) = lines_of("check", run)
    assert before["worst"] > 1.2
    assert before["chosen"]["kernel"].endswith("_few")

    header = Path(shutil.copy(COSTS, tmp_path))
    (after,) = lines_of("fit", run, "--header", header)
    assert after["worst"] < 1.03
    assert constants(header)["few_latency_us"] == pytest.approx(constants(COSTS)["few_latency_us"] + 20, rel=0.15)
    assert constants(header)["send_per_slot"] == constants(COSTS)["send_per_slot"], "no sample bears on it"
    assert re.sub(r"= [^;]+;", "", header.read_text()) == re.sub(r"= [^;]+;", "", COSTS.read_text())


def test_a_calibration_mends_choices_that_the_model_gets_wrong(tmp_path):
    run = run_where_few_is_slower(tmp_path / "run.jsonl", 20)
    before, after = lines_of("calibrate", run, run, "--wrong-by", 4)
    assert before["mean"] > 1.05 > after["mean"]


def test_a_damaged_run_is_named(tmp_path):
    (tmp_path / "run.jsonl").write_text(json.dumps(H100) + '\n{"operation": "gemm"}\n')
    result = tool("check", tmp_path / "run.jsonl")
    assert result.returncode == 1
    assert "has no text 'format'" in result.stderr
