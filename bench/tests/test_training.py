"""The training benchmark's contenders and checks, on the CPU."""

import pytest
import torch

from bench.training import linear, norms


@pytest.mark.parametrize("name", norms.CASES)
def test_the_check_passes_both_contenders_and_fails_another_inputs_result(name):
    torch.manual_seed(0)
    case, inputs, other = norms.CASES[name], norms.seeded_inputs(64, 256, "cpu"), norms.seeded_inputs(64, 256, "cpu")
    for step in (case.ours, case.plain):
        assert case.error(inputs, step(inputs)) <= case.max_error
        assert case.error(other, step(inputs)) > case.max_error


def test_the_linear_step_is_checked_and_weighed():
    torch.manual_seed(0)
    step = linear.LinearStep(64, 128, "cpu")
    assert 1e-2 < step.error(step.run("blockscale")) <= linear.MAX_ERROR
    assert step.saved_bytes("blockscale") == step.saved_bytes("torch_bf16") * 33 // 64
