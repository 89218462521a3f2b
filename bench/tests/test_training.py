"""The training benchmark's contenders and checks, on the CPU."""

import pytest
import torch

from bench.report import training as report
from bench.tests.small_models import SMALL_MODELS
from bench.training import experts, linear, norms, quack, quack_search
from bench.worker import WorkerError


@pytest.mark.parametrize("name", norms.CASES)
def test_the_check_passes_both_contenders_and_fails_another_inputs_result(name):
    torch.manual_seed(0)
    case, inputs, other = norms.CASES[name], norms.seeded_inputs(64, 256, "cpu"), norms.seeded_inputs(64, 256, "cpu")
    for step in (case.ours, case.plain):
        assert case.error(inputs, step(inputs)) <= case.max_error
        assert case.error(other, step(inputs)) > case.max_error


def test_the_linear_step_is_checked_and_weighed():
    torch.manual_seed(0)
    step = linear.LinearStep(64, 96, 128, "cpu")
    assert 1e-2 < step.error(step.run("blockscale")) <= linear.MAX_ERROR
    assert step.saved_bytes("blockscale") == step.saved_bytes("torch_bf16") * 33 // 64


@pytest.mark.parametrize("kind", experts.MAX_ERROR)
def test_the_experts_step_is_checked(kind):
    torch.manual_seed(0)
    step, other = (experts.ExpertsStep(SMALL_MODELS[1], kind, 64, "cpu") for _ in range(2))
    outputs = step.run(step.ours)
    assert len(outputs) == (3 if kind == "packed" else 5)
    assert 0 < step.error(outputs) <= experts.MAX_ERROR[kind] < other.error(outputs)
    if kind == "mxfp8":
        products = experts.ProductsStep(step)
        assert 1e-2 < products.error(products.run(True)) <= linear.MAX_ERROR


class FakeWorker:
    """Later changes are faster, but the third faults and the second is wrong."""

    def call(self, function, *args):
        if function is quack.version:
            return "1.0"
        change, blocks_per_sm = args[2:]
        if change == 3 or (change == 2 and function is quack.measure):
            raise WorkerError("a fault" if change == 3 else "wrong")
        us = 100.0 - 10 * change + blocks_per_sm
        return us if function is quack.trial_us else (us, 0.002, {"change": change})


def test_quack_gets_its_fastest_right_settings_or_a_reason():
    def backward_row(changes):
        row = {"suite": "rmsnorm", "case": "backward/64", "size": 8, "us": 70.0, "floor_us": 35.0}
        row |= {"peers_us": {}, "peers_rel_error": {}, "not_measured": {}}
        quack_search.add_to_row(row, FakeWorker(), 8, 64, changes)
        return row

    row = backward_row([0, 1, 2, 3])
    assert row["peers_settings"] == {"quack": {"change": 1, "version": "1.0"}}
    assert "| backward | 8x64 | 70.0 | 35.0 |  | 91.0 | 2.00 |  | 1.30 |" in report.markdown(
        {"device": "", "rows": [row]}
    )
    assert backward_row([2])["not_measured"] == {"quack": "wrong"}
