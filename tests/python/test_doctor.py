"""What `doctor` says of this build and this machine."""

import os

import pytest
from command import attempt, blockscale, refusal

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"]


@pytest.fixture(scope="module")
def report():
    return blockscale("doctor")


def test_every_device_runs_every_format(report):
    assert report["ok"]
    for device in [report["cpu"], *report["gpus"]]:
        assert list(device["kernels"]) == FORMATS
        assert all(device["kernels"].values())
        assert len(device["operations"]) == 8
        assert all(kernel for choices in device["operations"].values() for kernel in choices.values())
        assert device["self_test"]["failures"] == []
        assert device["self_test"]["passed"] >= len(device["operations"]) * len(FORMATS)


def test_architectures_are_labelled(report):
    evidence = {row["arch"]: row["evidence"] for row in report["architectures"]}
    assert {80, 87, 90, 100, 110, 120} <= set(evidence)
    assert set(evidence.values()) <= {"run on hardware", "run as a shadow build", "compiled only"}
    for row in report["architectures"]:
        assert row["built"] == (row["target"] in report["targets"])


def test_an_architecture_needs_no_such_gpu():
    (row,) = blockscale("doctor", "--arch", "sm_120a")["architectures"]
    assert (row["arch"], row["smem_bytes"]) == (120, 101376)
    assert [kernel is not None for kernel in row["kernels"].values()] == [row["built"]] * len(FORMATS)
    text = attempt("doctor", "--arch", "12.0").stdout
    if row["built"]:
        assert "* A portable kernel, not one written for sm_120." in text
        assert ("They run from PTX" in text) == (row["target"] == "ptx") == (row["why_ptx"] is not None)
    else:
        assert "-DBLOCKSCALE_TARGETS=120f" in row["why_no_code"]
        assert row["why_no_code"] in text


def test_an_unknown_architecture_lists_the_known():
    assert "--arch: 75 is not one of 80," in refusal("doctor", "--arch", 75, status=2)


def test_says_why_there_is_no_gpu():
    result = attempt("doctor", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0
    assert "\nno GPU: " in result.stdout
    assert ", 0 failed" in result.stdout
