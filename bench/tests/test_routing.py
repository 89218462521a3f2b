import pytest
import torch

from bench.cases import ROUTINGS, TABLE_MODELS, Cell, models
from bench.routing import draw_ids, expected_experts, sort_by_expert

GPT_OSS = models()["gpt-oss-120b"]


def test_expected_experts_are_the_known_counts():
    assert [expected_experts(Cell(GPT_OSS, tokens)) for tokens in (1, 4, 16, 64, 256)] == [4, 15, 51, 111, 128]


@pytest.mark.parametrize("model", TABLE_MODELS)
@pytest.mark.parametrize("tokens", [1, 4, 16, 64, 256])
def test_every_uniform_draw_touches_the_expected_number_of_experts(model, tokens):
    cell = Cell(models()[model], tokens)
    assert {len(ids.unique()) for ids in draw_ids(cell, 3)} == {expected_experts(cell)}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_token_gets_distinct_valid_experts_and_the_same_each_time(routing):
    cell = Cell(GPT_OSS, 100, routing)
    ids = draw_ids(cell, 2)[1]
    assert (ids.shape, ids.dtype) == ((100, 4), torch.int32)
    assert all(len(set(token)) == 4 and set(token) <= set(range(128)) for token in ids.tolist())
    assert torch.equal(ids, draw_ids(cell, 2)[1])


def test_small_draws_share_no_experts():
    assert len(torch.cat(draw_ids(Cell(GPT_OSS, 1), 8)).unique()) == 32


def test_skewed_routings_are_skewed():
    def busiest(routing):
        return draw_ids(Cell(GPT_OSS, 1024, routing), 1)[0].flatten().bincount().topk(2).values.tolist()

    assert busiest("uniform")[0] < 64  # The mean is 32.
    assert 400 < busiest("zipf")[0] < 700
    assert busiest("hot")[0] == 1024
    assert busiest("hot")[1] < 64


def test_sort_by_expert():
    order = sort_by_expert(torch.tensor([[3, 0], [0, 2], [3, 2]], dtype=torch.int32), experts=4)
    assert order.slot_of_row.tolist() == [1, 2, 3, 5, 0, 4]
    assert order.token_of_row.tolist() == [0, 1, 1, 2, 0, 2]
    assert order.row_of_slot.tolist() == [[4, 0], [1, 2], [5, 3]]
    assert order.counts.tolist() == [2, 0, 2, 2]
    assert order.offsets.tolist() == [0, 2, 2, 4, 6]
