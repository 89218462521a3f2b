"""Seeded draws of the experts that each token visits, and their sort by expert."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.cases import Cell


def expected_experts(cell: Cell) -> int:
    """How many experts a uniform routing touches, on average."""
    experts = cell.model.experts
    return round(experts * (1 - (1 - cell.model.top_k / experts) ** cell.tokens))


def _log_popularity(cell: Cell) -> Tensor:
    rank = torch.arange(1, cell.model.experts + 1, dtype=torch.float32)
    match cell.routing:
        case "uniform":
            return torch.zeros_like(rank)
        case "zipf":
            return -rank.log()
        case "hot":
            return torch.where(rank == 1, torch.inf, 0.0)
    raise ValueError(f"unknown routing '{cell.routing}'")


def _draw_once(cell: Cell, generator: torch.Generator) -> Tensor:
    """A small uniform draw can miss the expected count of experts by 15%, and the time with it: so draw again."""
    while True:
        noise = torch.empty(cell.tokens, cell.model.experts).exponential_(generator=generator)
        ids = (_log_popularity(cell) - noise.log()).topk(cell.model.top_k).indices  # Gumbel top-k: no repeats
        if cell.routing != "uniform" or len(torch.unique(ids)) == expected_experts(cell):
            return ids


def draw_ids(cell: Cell, count: int) -> list[Tensor]:
    """`count` routings [tokens, top_k] that differ only in the experts' names, and share as few experts as can be."""
    generator = torch.Generator().manual_seed(cell.tokens)
    used, compact = torch.unique(_draw_once(cell, generator), return_inverse=True)
    names = torch.randperm(cell.model.experts, generator=generator, dtype=torch.int32)
    return [names[(compact + draw * len(used)) % cell.model.experts] for draw in range(count)]


@functools.cache
def experts_used(cell: Cell) -> int:
    return len(torch.unique(draw_ids(cell, 1)[0]))


@dataclass(frozen=True)
class Sorted:
    """The slots in order of expert. Slot t * top_k + j is token t's j-th expert; a row is a place in that order."""

    slot_of_row: Tensor
    token_of_row: Tensor
    row_of_slot: Tensor  # [tokens, top_k]
    counts: Tensor  # [experts]
    offsets: Tensor  # [experts + 1]


def sort_by_expert(ids: Tensor, experts: int) -> Sorted:
    flat = ids.flatten()
    order = flat.argsort(stable=True)
    counts = flat.new_zeros(experts).index_add_(0, flat, torch.ones_like(flat))
    return Sorted(
        slot_of_row=order.int(),
        token_of_row=(order // ids.shape[1]).int(),
        row_of_slot=order.argsort().int().view_as(ids),
        counts=counts,
        offsets=torch.cat([counts.new_zeros(1), counts.cumsum(0).int()]),
    )
