"""What `bench` reports. How fast the kernels are is no test's business."""

import pytest
from command import TOLERANCE, attempt, blockscale, refusal

BENCH = ["bench", "--operation=moe", "--model=qwen3-30b"]


def test_a_checked_row_for_each_batch_size(target):
    device, dtype = target
    name = "f32" if dtype.itemsize == 4 else "bf16"
    rows = blockscale(*BENCH, "--tokens=1,4", f"--device={device}", f"--dtype={name}")["rows"]
    # Four tokens that each choose 8 of 128 experts touch 128 * (1 - (15/16)^4) = 29.1 of them.
    assert [(row["size"], row["experts_in_use"]) for row in rows] == [(1, 8), (4, 29)]
    for row in rows:
        assert (row["suite"], row["case"], row["activations"]) == ("moe", "qwen3-30b", name)
        assert (row["selected"], row["ok"]) == (True, True)
        assert 0 < row["rel_error"] < TOLERANCE[dtype]
        assert min(row["us"], row["floor_us"], row["estimate_us"]) > 0


def test_globs_force_kernels_and_mark_the_selected_one():
    rows = blockscale(*BENCH, "--tokens=1", "--device=cpu", "--kernels=nothing,cpu_*")["rows"]
    kernels = [row["kernel"] for row in rows]
    assert "cpu_portable" in kernels
    assert len(set(kernels)) == len(kernels)
    assert [row for row in rows if row["selected"]] == [min(rows, key=lambda row: row["estimate_us"])]
    assert len({row["floor_us"] for row in rows}) == 1


def test_8_bit_activations_run_their_own_kernels():
    rows = blockscale(*BENCH, "--tokens=2", "--device=cpu", "--activations=int8", "--kernels=*")["rows"]
    assert "cpu_portable_int8" in [row["kernel"] for row in rows]
    for row in rows:
        assert (row["kernel"][-5:], row["activations"], row["ok"]) == ("_int8", "int8", True)


@pytest.mark.parametrize("routing", ["zipf", "hot"])
def test_skewed_routing_touches_fewer_experts(routing):
    (row,) = blockscale(*BENCH, "--tokens=8", f"--routing={routing}")["rows"]
    assert (row["routing"], row["ok"]) == (routing, True)
    assert 8 < row["experts_in_use"] < 128 * (1 - (15 / 16) ** 8) - 1


def test_table():
    _, header, row = attempt(*BENCH, "--tokens=1", "--device=cpu").stdout.splitlines()
    assert header.split()[:5] == ["model", "tokens", "experts", "us", "floor_us"]
    assert row.split()[:3] == ["qwen3-30b", "1", "8"]
    assert " * cpu_" in row


def test_a_filter_that_matches_nothing_fails():
    assert "--kernels=sm90_* matches no kernel" in refusal(*BENCH, "--device=cpu", "--kernels=sm90_*")


@pytest.mark.parametrize(
    "flag", ["--operation=sort", "--model=gpt-5", "--tokens=0", "--tokens=4,x", "--routing=even", "--dtype=fp8"]
)
def test_wrong_usage(flag):
    name = flag.partition("=")[0]
    assert name in refusal(*[word for word in BENCH if not word.startswith(name)], flag, status=2)
