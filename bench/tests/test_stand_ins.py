"""The rows and the table of Blackwell's kernels with stand-in MMAs."""

import json
import subprocess

import pytest

from bench import command, stand_ins
from bench.report import calls


def printed(case, kernel, mma_share, dram_share):
    shares = {"mma_share": mma_share, "dram_share": dram_share}
    return json.dumps({"case": case, "kernel": kernel, "sms": 32, "us": 9.0, "cycles": 1e4} | shares)


def test_a_case_shows_its_own_limit_for_each_back_end():
    large, decoding = "gemm nvfp4 as-given 8192 8192 8192", "moe qwen3-30b nvfp4 32"
    rows = [
        *stand_ins.rows_of(printed(large, "sm100_nvfp4_bf16_pair192_gather4", 0.9, 0.1), 100, "mma"),
        *stand_ins.rows_of(printed(decoding, "sm100_nvfp4_nvfp4_t32_gather4", 0.01, 0.75), 100, "dram"),
        *stand_ins.rows_of(printed(large, "sm120_nvfp4_bf16_cooperative128_gather4", 0.8, 0.2), 120, "mma"),
    ]
    table = calls.stand_ins({"device": "H200", "rows": rows}).splitlines()
    assert table[2] == f"| `{large}` | MMA | 90% in `pair192` | 80% in `cooperative128` |"
    assert table[3] == f"| `{decoding}` | DRAM | 75% in `t32` | n/a |"


@pytest.mark.parametrize("sm", stand_ins.BACK_ENDS)
@pytest.mark.parametrize("case", ["matmul mxfp8 mxfp8 512 512 8192", "gemm nvfp4 as-given 768 512 8192"])
def test_no_stand_in_is_quicker_than_its_mma(sm, case):
    tool = command.path().with_name("blockscale_stand_ins")
    if not tool.exists() or command.report("explain", "--operation=gemm")["arch"] != 90:
        pytest.skip("it needs Hopper, and make stand-ins")
    (row,) = stand_ins.rows_of(
        subprocess.check_output([tool, f"--sm={sm}", "--sms=2"], input=case, text=True), sm, "mma"
    )
    assert row["kernel"].startswith(f"sm{sm}_")
    assert 0 < row["share"] <= 1
