import json

import pytest

from bench import report, summary


def row(case, size, us, **peers_us):
    return {
        "suite": "moe",
        "case": case,
        "size": size,
        "activations": "bf16",
        "us": us,
        "floor_us": 10.0,
        "peers_us": peers_us,
    }


RESULTS = {
    "device": "NVIDIA H100",
    "commit": "abc",
    "rows": [
        row("qwen3-30b", 4, 40.0, triton_kernels=400.0, humming=320.0),
        row("qwen3-30b", 1, 10.0, triton_kernels=20.0, humming=30.0),
        row("qwen3-30b", 16, 20.0, triton_kernels=50.0) | {"not_measured": {"humming": "it crashed"}},
        row("qwen3-30b/zipf", 1, None, humming=15.0),
        row("nvfp4/10x768x5120", 1024, 20.0, grouped_mm_bf16=22.0) | {"suite": "gemm", "kernel": "sm90"},
        row("gpt-oss-20b", 4096, 20.0, triton_kernels=40.0, humming=50.0, humming_fp8=30.0)
        | {"activations": "fp8", "rel_error": 0.045, "peers_rel_error": {"humming_fp8": 0.044}}
        | {"batch_invariant": {"us": 25.0}},
    ],
}


def test_tables_and_means():
    lines = summary.markdown(RESULTS, "plot.svg").splitlines()
    for expected in (
        "| geometric mean | MoE table, 3 cells | other shapes, 1 cells |",
        "| speed over the faster FP4 peer | 4.00 (2 cells) | n/a |",
        "| blockscale: time over the floor | 2.00 | n/a |",
        "| Humming | 30.0 | 320 | n/a |",
        "| our speed over the faster FP4 peer | 2.00 | 8.00 | n/a |",
        "- Humming was not measured in places: it crashed",
        "| qwen3-30b/zipf | 1 | 10.0 | n/a | n/a | 15.0 | n/a |",
        "| gpt-oss-20b | 4096 | 10.0 | 20.0 | 40.0 | 50.0 | 30.0 | 2.00 | 1.50 | 4.5e-2 and 4.4e-2 |",
        "| gpt-oss-20b, FP8 | 4096 | 20.0 | 25.0 | 1.25 |",
        "| NVFP4, BF16 | 10 groups of 1024x768x5120 | 10.0 | 20.0 | 22.0 | 2.00 | 1.10 | `sm90` |",
    ):
        assert expected in lines


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "h100.json").write_text(json.dumps(RESULTS))
    return tmp_path / "h100.json", tmp_path / "page.md", tmp_path / "plot.svg"


def test_only_the_marked_part_of_the_page_changes_and_only_once(paths):
    _, page, plot = paths
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    report.update(*paths)
    first = page.read_text(), plot.read_text()
    assert first[0] == f"before\n{report.BEGIN}\n{summary.markdown(RESULTS, 'plot.svg')}\n{report.END}\nafter\n"
    assert "qwen3-30b" in first[1]
    assert "zipf" not in first[1]
    report.update(*paths)
    assert (page.read_text(), plot.read_text()) == first


def test_a_page_without_markers_is_left_alone(paths):
    _, page, plot = paths
    page.write_text("prose\n")
    with pytest.raises(ValueError, match="needs the line"):
        report.update(*paths)
    assert page.read_text() == "prose\n"
    assert not plot.exists()
