"""The part of the vLLM plug-in that needs no vLLM. tests/vllm has the rest."""

import pytest
import torch
from blockscale._vllm.staging import Arrivals, InputScales, Options, Scheme

SCHEME = Scheme("nvfp4", "modelopt")


def check(shards, filled=(), began_as_zeros=True, without=None):
    """Of a layer with three parts. The loader is called for `shards`, and the `filled` parts hold values."""
    arrivals = Arrivals([4, 2, 2])
    staged = dict(zip(SCHEME.names(), [*SCHEME.zeros(8, 32), torch.zeros(3)], strict=True))
    for name in staged.keys() - {without}:
        for shard in shards:
            arrivals.note(name, shard)
        for part in filled:
            staged[name].split([4, 2, 2] if staged[name].dim() > 1 else 1)[part].view(torch.uint8).fill_(1)
    arrivals.check("qkv_proj", staged, began_as_zeros)


@pytest.mark.parametrize("shards", [[None], "qkv", "qqkkvv", [0, 1, 2], [(0, 1), 2]])
def test_every_way_to_load_a_layer_passes_even_with_zeros(shards):
    check(shards)
    check(shards, began_as_zeros=False)


def test_parameters_may_be_written_without_their_loaders():
    check([], filled=[0, 1, 2])


@pytest.mark.parametrize("name", SCHEME.names())
def test_a_missing_tensor_is_named(name):
    with pytest.raises(ValueError, match=f"qkv_proj: the checkpoint has no {name}$"):
        check("qkv", [0, 1, 2], without=name)


@pytest.mark.parametrize(("filled", "began_as_zeros"), [([0, 2], True), ([0, 1, 2], False)])
def test_a_missing_part_is_refused(filled, began_as_zeros):
    with pytest.raises(ValueError, match="no weight for 1 of its 3 parts"):
        check("qv", filled, began_as_zeros)


def test_shards_share_the_largest_input_scale_and_a_reload_may_not_change_it():
    scales = InputScales(Options("nvfp4-static", is_dummy=False), "input_scale")
    for _ in range(2):
        scales.note("input_scale", "input_scale", torch.tensor(0.25))
        scales.note("input_scale", "input_global_scale", torch.tensor([2.0]))
        assert scales.take("qkv_proj") == {"input_scale": 0.5}
    with pytest.raises(ValueError, match="qkv_proj has no input_scale"):
        scales.take("qkv_proj")
    scales.note("input_scale", "input_scale", torch.tensor(0.25))
    with pytest.raises(ValueError, match="other input scales"):
        scales.take("qkv_proj")


def test_other_modes_take_no_input_scale():
    scales = InputScales(Options("nvfp4", is_dummy=False), "input_scale")
    scales.note("input_scale", "input_scale", torch.tensor(0.25))
    assert scales.take("qkv_proj") == {}
