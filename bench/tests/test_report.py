import json

import pytest

from bench.report import moe, pages, sweeps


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
    lines = moe.markdown(RESULTS).splitlines()
    for expected in (
        "| geometric mean | MoE table, 3 cells | other shapes, 1 cells |",
        "| speed over the faster FP4 peer | 4.00 (2 cells) | n/a |",
        "| blockscale: time over the roofline | 2.00 | n/a |",
        "| Humming | 30.0 | 320 | n/a |",
        "| our speed over the faster FP4 peer | 2.00 | 8.00 | n/a |",
        "- Humming was not measured in places: it crashed",
        "| qwen3-30b/zipf | 1 | 10.0 | n/a | n/a | 15.0 | n/a |",
        "| gpt-oss-20b | 4096 | 10.0 | 20.0 | 40.0 | 50.0 | 30.0 | 2.00 | 1.50 | 4.5e-2 and 4.4e-2 |",
        "| gpt-oss-20b, FP8 | 4096 | 20.0 | 25.0 | 1.25 |",
        "| NVFP4, BF16 | 10 groups of 1024x768x5120 | 10.0 | 20.0 | 22.0 | 2.00 | 1.10 | n/a | `sm90` |",
    ):
        assert expected in lines


def test_marlin_joins_the_tables_where_it_has_a_time():
    assert "Marlin" not in moe.markdown(RESULTS)
    rows = [row("qwen3-30b", 1, 10.0, triton_kernels=20.0, humming=30.0, marlin=15.0)]
    lines = moe.markdown(RESULTS | {"rows": rows}).splitlines()
    assert {"| Marlin | 15.0 |", "| our speed over the faster FP4 peer | 1.50 |"} <= set(lines)


def dense_row(shape, size, us, **peers_us):
    return row(f"nvfp4/{shape}", size, us, **peers_us) | {"suite": "gemm", "kernel": "sm90"}


SWEEP_ROWS = [
    dense_row("6144x4096", 1, 10.0, cublas_bf16=40.0, humming=20.0, marlin=30.0)
    | {"portable": {"us": 60.0}, "after_kernel": {"us": 15.0, "floor_us": 12.0, "peers_us": {"marlin": 30.0}}},
    dense_row("768x4096", 16, 40.0, cublas_bf16=39.9, marlin=80.0) | {"not_measured": {"humming": "it crashed"}},
    dense_row("768x4096", 512, None, cublas_bf16=20.0),
    row("glm-5", 1, 20.0, humming=10.0, marlin=40.0),
    row("glm-5", 4096, 20.0, marlin=40.0),
]


def test_the_sweeps_in_brief():
    results = RESULTS | {"rows": RESULTS["rows"] + SWEEP_ROWS}
    lines = [*sweeps.dense(results).splitlines(), *sweeps.layers(results).splitlines()]
    for expected in (
        "| cells | 2 | 0 | 1 |",
        "| time over the roofline | 2.00 | n/a | n/a |",
        "| the same, at worst | 4.00 (llama-3-8b/tp8/qkv at 16) | n/a | n/a |",
        "| speed over Humming | 2.00 (1 cells) | n/a | n/a |",
        "| least speed over cuBLAS BF16, from 16 million weights | 4.00 (llama-3-8b/whole/qkv at 1) | n/a | n/a |",
        "| cells in which a peer is ahead | 1 of 2 | n/a | n/a |",
        "| time over the roofline | 1.25 | n/a | n/a |",
        "| llama-3-8b/whole/qkv |  | 1 (0.50) |",
        "| llama-3-8b/tp8/qkv | 16 (0.99) |  |",
        "- Humming has no time in 1 of 3 cells: it crashed",
        "| speed over the fastest peer on packed weights | 0.50 | n/a | 2.00 | 1.00 |",
        "| glm-5 | 1 (0.50) |",
    ):
        assert expected in lines
    assert moe.markdown(results) == moe.markdown(RESULTS)


def test_a_sweep_without_rows_says_so():
    assert sweeps.dense(RESULTS) == sweeps.layers(RESULTS) == sweeps.NOT_MEASURED


BEGIN, END = "<!-- moe-results:begin h100 -->", "<!-- moe-results:end -->"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "bench/results").mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    (tmp_path / "bench/results/h100.json").write_text(json.dumps(RESULTS))
    (tmp_path / "README.md").write_text(f"before\n{BEGIN}\nstale\n{END}\nafter\n")
    return tmp_path


def test_only_the_marked_part_of_the_page_changes_and_only_once(root):
    page, plot = root / "README.md", root / "moe-h100.svg"
    pages.update(root)
    first = page.read_text(), plot.read_text()
    assert first[0] == f"before\n{BEGIN}\n{moe.markdown(RESULTS)}\n{END}\nafter\n"
    assert "qwen3-30b" in first[1]
    assert "zipf" not in first[1]
    pages.update(root)
    assert (page.read_text(), plot.read_text()) == first


def test_a_marker_can_name_another_card(root):
    other = {"device": "NVIDIA H200", "commit": "def", "rows": [row("dsv3-tp8", 1, 15.0)]}
    (root / "bench/results/h200.json").write_text(json.dumps(other))
    (root / "README.md").write_text(f"<!-- moe-results:begin h200 -->\n{END}\n")
    text = pages.generated(root / "README.md", root)
    assert "Measured on NVIDIA H200 at commit def." in text
    assert "moe-h200.svg" in text
    assert "qwen3-30b" not in text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (BEGIN, "needs the line"),
        ("<!-- speed-results:begin -->", "names no block"),
        ("<!-- host-results:begin --><!-- host-results:end -->", "has no rows"),
        (f"<!-- moe-results:begin b200 -->{END}", "has no rows"),
    ],
)
def test_a_block_that_cannot_be_filled_leaves_every_page_alone(root, text, complaint):
    (root / "docs/page.md").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        pages.update(root)
    assert "stale" in (root / "README.md").read_text()
    assert not (root / "moe-h100.svg").exists()


def test_the_docs_show_what_the_results_files_hold():
    texts = {page: page.read_text() for page in pages.pages(pages.ROOT)}
    stale = [page.name for page, text in texts.items() if pages.generated(page, pages.ROOT) != text]
    assert stale == [], "run python -m bench.report"
    assert [name for name in pages.BLOCKS if f"<!-- {name}-results:begin" not in "".join(texts.values())] == []
