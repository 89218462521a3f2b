"""The package has the command test a Blackwell's kernels once. tests/emulator has the command's own side."""

import subprocess

import pytest
import torch
from blockscale import _proofs


@pytest.fixture
def commands(monkeypatch):
    """What is run on a machine whose GPU 0 is an H100, and whose GPU 1 is an RTX 50."""
    started = []
    monkeypatch.delenv("BLOCKSCALE_UNPROVEN_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(9, 0), (12, 0)][index])
    monkeypatch.setattr(_proofs, "_run", started.append)
    _proofs._prove.cache_clear()
    yield started
    _proofs._prove.cache_clear()


def test_only_a_blackwell_is_tested_and_only_once(commands):
    for index in (0, 1, 1):
        _proofs.prove_once(index)
    (command,) = commands
    assert command[1:] == ["doctor", "--prove=cuda:1"]
    assert "--prove" in subprocess.check_output([command[0], "doctor", "--help"], text=True)


def test_a_compiled_graph_has_it_done_while_tracing(commands):
    @torch.compile(fullgraph=True, backend="eager")
    def double(input):
        _proofs.prove_once(1)
        return 2 * input

    assert double(torch.ones(1)).item() == 2
    assert len(commands) == 1
