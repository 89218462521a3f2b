"""The rows that say how well kernels are chosen."""

import json

import pytest

from bench import command, selection
from bench.report import calls

H100 = {"device": "H100", "sm": 90, "sms": 132, "clock_mhz": 1980, "dram_bytes_per_us": 3.35e6, "l2_bytes": 50 << 20}


def sample(operation, m, kernel, us):
    problem = {"operation": operation, "format": "nvfp4", "activations": "as-given", "m": m, "n": 4096, "k": 4096}
    problem |= {"groups": 8, "top_k": 2} if operation == "moe" else {"groups": 1, "top_k": 0}
    return problem | {"kernel": f"sm90_nvfp4_bf16_{kernel}", "tile_slots": 0, "cluster_ctas": 0, "us": us}


@pytest.fixture
def tool():
    if "90a" not in command.report("doctor")["targets"]:
        pytest.skip("this build has no sm_90a code")
    return command.path().with_name("blockscale_fit")


def test_calibration_mends_a_choice_that_the_times_contradict(tool):
    run = "\n".join(map(json.dumps, [H100, sample("gemm", 1, "skinny", 12), sample("gemm", 1, "t256", 6)]))
    rows = list(selection.calibration_rows(tool, run, run))
    assert [(row["before"]["mean"], row["after"]["mean"]) for row in rows] == [(2, 1)] * 3
    assert "| 0.25 | 2.000 | 2.00 | 1.000 | 1.00 |" in calls.calibration({"rows": rows})


def test_each_operation_gets_a_row_that_names_its_worst_choice(tool):
    lines = [H100, sample("gemm", 1, "skinny", 6), sample("gemm", 1, "t256", 3)]
    lines += [sample("moe", 4096, "t160", 900), sample("moe", 4096, "t16", 4000)]
    dense, layers = selection.rows_of(tool, "\n".join(map(json.dumps, lines)))
    assert (dense["size"], dense["worst"], dense["worst_chosen"]["kernel"]) == (1, 2, "sm90_nvfp4_bf16_skinny")
    assert (layers["size"], layers["worst"]) == (1, 1)
