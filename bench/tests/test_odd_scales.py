import torch

from bench import odd_scales
from bench.cases import Model
from bench.data import seeded_weights


def test_one_scale_of_one_expert_turns_tiny_in_a_copy():
    weights = seeded_weights(Model("wide", 3, 2, 256, 512, "mxfp4"), "cpu")
    odd = odd_scales.with_tiny_scale(weights, expert=2)
    changed = odd.gate_up.scales != weights.gate_up.scales
    assert changed.sum((1, 2)).tolist() == [0, 0, 1]
    assert odd.gate_up.scales[changed].item() == odd_scales.TINY_SCALE
    assert torch.equal(odd.down.scales, weights.down.scales)
