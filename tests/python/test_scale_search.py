"""quantize --search-scales: no block gets worse, and the report is what the output really holds."""

import os

import numpy as np
import oracle
import pytest
from command import attempt, blockscale, read_tensors, relative_error, same_bytes, seeded_states, write_model


def round_trip(source, scratch, *flags):
    scratch.mkdir()
    report = blockscale("quantize", source, scratch / "codes", *flags)
    blockscale("dequantize", scratch / "codes", scratch / "values", "--dtype", "f32")
    return report["search"], read_tensors(scratch / "values")["a.weight"]


def block_errors(got, want, block):
    return (got.double() - want.double()).reshape(-1, block).square().sum(-1)


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize(("format_name", "most"), [("nvfp4", 0.9), ("mxfp4", 0.999), ("mxfp8", 1)])
def test_the_error_falls_by_what_is_reported(tmp_path, format_name, dialect, most):
    weight = seeded_states(150, 256).bfloat16()
    weight[3] = 0
    source, flags = (
        write_model(tmp_path / "model", {"a.weight": weight}),
        ["--format", format_name, "--dialect", dialect],
    )
    nothing, plain = round_trip(source, tmp_path / "plain", *flags)
    report, searched = round_trip(source, tmp_path / "searched", *flags, "--search-scales")
    assert nothing is None
    assert report["absmax_rel_error"] == pytest.approx(relative_error(plain, weight), rel=1e-5)
    assert report["rel_error"] == pytest.approx(relative_error(searched, weight), rel=1e-5)
    assert report["rel_error"] <= most * report["absmax_rel_error"]
    block = 16 if format_name == "nvfp4" else 32
    assert (block_errors(searched, weight, block) <= block_errors(plain, weight, block) * (1 + 1e-5)).all()


def test_it_comes_close_to_trying_every_scale(tmp_path):
    weight = seeded_states(64, 256)
    source = write_model(tmp_path / "model", {"a.weight": weight})
    report, _ = round_trip(source, tmp_path / "out", "--format", "nvfp4", "--search-scales")
    blocks = weight.double().numpy().reshape(-1, 1, 16)
    scales = oracle.decode(np.arange(1, 127), oracle.E4M3)[:, None] * np.abs(blocks).max() / 2688
    errors = np.square(oracle.decode(oracle.encode(blocks / scales, oracle.E2M1), oracle.E2M1) * scales - blocks)
    best = np.sqrt(errors.sum(-1).min(-1).sum() / np.square(blocks).sum())
    assert best * (1 - 1e-5) <= report["rel_error"] < 1.01 * best


@pytest.mark.parametrize("size", [1e-36, 6e37])
@pytest.mark.parametrize("format_name", ["nvfp4", "mxfp4", "mxfp8"])
def test_weights_near_the_ends_of_f32(tmp_path, format_name, size):
    weight = seeded_states(16, 64) * size
    source = write_model(tmp_path / "model", {"a.weight": weight})
    report, values = round_trip(source, tmp_path / "out", "--format", format_name, "--search-scales")
    assert report["rel_error"] == pytest.approx(relative_error(values, weight), rel=1e-3)


def test_the_bytes_do_not_depend_on_the_threads(plain, tmp_path):
    flags = ["--format", "nvfp4", "--search-scales"]
    for threads in "12":
        result = attempt(
            "quantize", plain("llama"), tmp_path / threads, *flags, env=os.environ | {"OMP_NUM_THREADS": threads}
        )
        assert "% below absmax's" in result.stdout
    one, two = (read_tensors(tmp_path / threads) for threads in "12")
    assert all(same_bytes(one[name], two[name]) for name in one)
    assert blockscale("verify", tmp_path / "1", "--against", plain("llama"))["against"]["rel_error"] < 0.085
