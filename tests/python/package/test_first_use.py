"""The package has the command test an unmeasured GPU's kernels once. tests/emulator has the command's own side."""

import json
import subprocess

import pytest
import torch
from blockscale import _first_use
from command import attempt


@pytest.fixture
def commands(monkeypatch):
    """What is run on a machine whose GPU 0 is an H100, and whose GPU 1 is an RTX 50."""
    started = []
    monkeypatch.delenv("BLOCKSCALE_UNPROVEN_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(9, 0), (12, 0)][index])
    monkeypatch.setattr(_first_use, "_UNTESTED_MAJORS", {9})  # This build may have no kernels for the other.
    monkeypatch.setattr(_first_use, "_run", started.append)
    _first_use._test.cache_clear()
    yield started
    _first_use._test.cache_clear()


def test_the_library_says_which_gpus_are_tested():
    for sm in (80, 90, 100, 110, 120):
        report = json.loads(attempt("explain", f"--arch={sm}", "--operation=moe", "--json").stdout)
        is_unmeasured = report["selected"] is not None and (sm != 90 or report["target"] == "ptx")
        assert (sm // 10 not in _first_use._UNTESTED_MAJORS) == is_unmeasured


def test_only_an_unmeasured_gpu_is_tested_and_only_once(commands):
    for index in (0, 1, 1):
        _first_use.test_at_first_use(index)
    (command,) = commands
    assert command[1:] == ["doctor", "--prove=cuda:1"]
    assert "--prove" in subprocess.check_output([command[0], "doctor", "--help"], text=True)


def test_a_compiled_graph_has_it_done_while_tracing(commands):
    @torch.compile(fullgraph=True, backend="eager")
    def double(input):
        _first_use.test_at_first_use(1)
        return 2 * input

    assert double(torch.ones(1)).item() == 2
    assert len(commands) == 1
