"""The CPU's stand-ins for what a GPU does to the operands of the 8-bit modes."""

import blockscale
import pytest
import torch

from bench.pytorch.eight_bits import round_to_int8, rounded_weight


@pytest.mark.parametrize(("activations", "error"), [(None, 0), ("fp8", 0.0215), ("int8", 0.0084)])
def test_gaussian_weights_move_as_the_docs_say(activations, error):
    values = torch.randn(256, 4096, generator=torch.Generator().manual_seed(0))
    weight = blockscale.quantize(values, "nvfp4")
    exact = blockscale.dequantize(weight, torch.float32)
    assert float((rounded_weight(weight, activations) - exact).norm() / exact.norm()) == pytest.approx(error, rel=0.1)


def test_an_outlier_coarsens_only_its_own_block():
    row = torch.ones(1, 200)
    row[0, 0] = 1024
    rounded = round_to_int8(torch.nn.Identity(), (row,))
    torch.testing.assert_close(rounded[0], torch.tensor([1024.0] + [0] * 127 + [1] * 72))
