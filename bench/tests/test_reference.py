import dataclasses
import math

import pytest
import torch

from bench import reference
from bench.cases import Cell, models
from bench.data import Linears, quantize, seeded_batches, seeded_weights
from bench.tests.small_models import SMALL_MODELS


def test_expert_bytes_are_the_checkpoints():
    assert models()["gpt-oss-20b"].expert_bytes == 3 * 2880 * 90 * 17
    assert models()["qwen3-30b"].expert_bytes == 3 * 768 * 128 * 9


@pytest.mark.parametrize(("format", "scales", "factor"), [("mxfp4", [128], 2.0), ("nvfp4", [0x3C, 0x3C], 1.5)])
def test_decode_takes_the_low_nibble_first(format, scales, factor):
    codes = torch.tensor([[[0x71, 0x3A] * 8]], dtype=torch.uint8)
    linears = Linears(format, codes, torch.tensor([[scales]], dtype=torch.uint8), torch.tensor([0.25]), None)
    assert linears.decode(0).tolist() == [[value * factor / 4 for value in (0.5, 6, -1, 1.5)] * 8]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_quantized_weights_are_close_and_exact_in_bf16(format):
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 50
    codes, scales, global_scale = quantize(matrix, format)
    decoded = Linears(format, codes[None], scales[None], global_scale[None], None).decode(0)
    assert (decoded - matrix).norm() / matrix.norm() < (0.03 if format == "mxfp8" else 0.13)
    assert torch.equal(decoded.bfloat16().float(), decoded)


def expert_in_float64(weights, expert, token):
    def linear(linears, vector):
        return linears.decode(expert).double() @ vector + (0 if linears.bias is None else linears.bias[expert])

    form, activated = weights.model.swiglu, []
    limit = form.limit
    for gate, up in linear(weights.gate_up, token.double()).view(-1, 2).tolist():
        clamped = min(gate, limit)
        activated.append(
            clamped / (1 + math.exp(-form.alpha * clamped)) * (max(min(up, limit), -limit) + form.up_offset)
        )
    return linear(weights.down, torch.tensor(activated, dtype=torch.float64))


@pytest.mark.parametrize("model", SMALL_MODELS, ids=lambda model: model.name)
def test_layer_matches_float64_token_by_token(model):
    weights, batches = seeded_weights(model, "cpu"), seeded_batches(Cell(model, 5), 2, "cpu")
    for batch, output in zip(batches, reference.layer(weights, batches), strict=True):
        for token, ids, factors, row in zip(
            batch.hidden_states, batch.topk_ids, batch.topk_weights, output, strict=True
        ):
            expected = sum(w * expert_in_float64(weights, e, token) for e, w in zip(ids, factors, strict=True))
            assert (row - expected).norm() / expected.norm() < 1e-5


def test_the_check_passes_rounding_and_nothing_worse():
    expected = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    assert 1e-3 < reference.checked_error(expected.bfloat16(), expected) < 3e-3
    unwritten, one_wrong_token = expected.clone(), expected.clone()
    unwritten[7, 7] = math.nan
    one_wrong_token[7] *= 1.1
    for output in (expected * 1.015, unwritten, one_wrong_token):
        with pytest.raises(reference.WrongOutputError):
            reference.checked_error(output, expected)


def rounded_to_e4m3(values):
    values = values.bfloat16().float()
    scales = (values.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


def test_the_fp8_limits_leave_a_third_over_what_rounding_costs():
    model = dataclasses.replace(models()["gpt-oss-20b"], experts=4, hidden=512, intermediate=512)
    weights, batches = seeded_weights(model, "cpu"), seeded_batches(Cell(model, 128), 1, "cpu")
    inputs, matrix = batches[0].hidden_states, weights.down.decode(0).T
    product = rounded_to_e4m3(inputs) @ matrix, inputs.float() @ matrix
    layer = reference.layer(weights, batches, rounded_to_e4m3)[0], reference.layer(weights, batches)[0]
    for pair, slack, cost in (
        (product, reference.FP8_PRODUCT_SLACK, 2.7e-2),
        (layer, reference.FP8_LAYER_SLACK, 4.5e-2),
    ):
        assert reference.checked_error(*pair, slack) == pytest.approx(cost, rel=0.03)
        assert slack * reference.MAX_ERROR == pytest.approx(cost * 4 / 3, rel=0.03)


def test_the_nvfp4_limits_leave_as_much_with_the_weights_rounded_too(monkeypatch):
    model = dataclasses.replace(models()["qwen3-30b"], experts=4, top_k=4, hidden=512, intermediate=512)
    weights, batches = seeded_weights(model, "cpu"), seeded_batches(Cell(model, 128), 1, "cpu")

    def outputs(rounded):
        product = rounded(batches[0].hidden_states) @ weights.down.decode(0).T
        return product, reference.layer(weights, batches, rounded)[0]

    exact, decode = outputs(torch.Tensor.float), Linears.decode
    monkeypatch.setattr(Linears, "decode", lambda linears, expert: rounded_to_e4m3(decode(linears, expert)))
    slacks = reference.FP8_PRODUCT_SLACK, reference.FP8_LAYER_SLACK
    for output, expected, slack in zip(outputs(rounded_to_e4m3), exact, slacks, strict=True):
        slack = reference.fp8_slack(slack, "nvfp4")
        cost = reference.checked_error(output, expected, slack)
        assert slack * reference.MAX_ERROR == pytest.approx(cost * 4 / 3, rel=0.08)
