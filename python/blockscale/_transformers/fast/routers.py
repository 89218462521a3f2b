"""Finds the routers that `blockscale.route` computes, so that a captured step can use it in their place."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._modules import MoE
from ..._ops import GROUP_SCORES, SCORE_FUNCTIONS, route
from .stand_ins import once_for_each_kind, stand_in, takes_one_tensor, tensors_of

_CHOICE_BIAS = "e_score_correction_bias"


class _Recipe(NamedTuple):
    choices: dict[str, Any]
    has_float32_logits: bool


def _forward(recipe: _Recipe, router: Any, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """transformers' routers give the logits, the weights and the ids."""
    operands = input.reshape(-1, input.shape[-1]), router.weight, getattr(router, "bias", None)
    dtype = torch.float32 if recipe.has_float32_logits else input.dtype
    logits = torch.nn.functional.linear(*(None if one is None else one.to(dtype) for one in operands))  # type: ignore[arg-type]
    ids, weights = route(logits, router.top_k, choice_bias=getattr(router, _CHOICE_BIAS, None), **recipe.choices)
    return logits, weights, ids


def _candidates(router: Any) -> Iterator[dict[str, Any]]:
    groups = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    groupings = [{}, {"groups": groups, "groups_kept": getattr(router, "topk_group", None)}]
    scalings = dict.fromkeys([1.0, float(getattr(router, "routed_scaling_factor", None) or 1)])
    for score, renormalize, scaling, grouping, by in itertools.product(
        SCORE_FUNCTIONS, (False, True), scalings, groupings, GROUP_SCORES
    ):
        yield {"score": score, "renormalize": renormalize, "scaling": scaling, "group_score": by, **grouping}


def _by_expert(logits: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter(1, ids.long(), weights)


@once_for_each_kind
def _recipe_of(router: Any) -> _Recipe | None:
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    hidden = router.weight.shape[1]
    tensors = {name: normal(tensor.shape) / 2 for name, tensor in tensors_of(router).items()}
    rows = normal(64, hidden) * torch.logspace(-0.5, 0.7, 64, dtype=torch.float32)[:, None] / hidden**0.5
    other = stand_in(router, tensors)
    theirs = other.forward(rows)
    halves = stand_in(router, {name: tensor.bfloat16() for name, tensor in tensors.items()}).forward(rows.bfloat16())
    for choices in _candidates(router):
        ours = _forward(recipe := _Recipe(choices, halves[0].dtype is torch.float32), other, rows)
        if [one.shape for one in ours] != [one.shape for one in theirs] or not torch.allclose(
            ours[0], theirs[0], 0, 1e-4
        ):
            return None
        if torch.allclose(_by_expert(*ours), _by_expert(*theirs), 1e-4, 1e-7):
            return recipe
    return None


def _is_router(module: torch.nn.Module) -> bool:
    names = tensors_of(module).keys()
    return hasattr(module, "top_k") and names - {"bias", _CHOICE_BIAS} == {"weight"} and takes_one_tensor(module)


@contextlib.contextmanager
def fused_routers(model: torch.nn.Module) -> Iterator[None]:
    """It does not last, since hooks and losses expect the types that the model's own routers give."""
    blocks = [block for block in model.modules() if isinstance(getattr(block, "experts", None), MoE)]
    found = {
        one: recipe for block in blocks for one in block.children() if _is_router(one) and (recipe := _recipe_of(one))
    }
    try:
        for router, recipe in found.items():
            vars(router)["forward"] = functools.partial(_forward, recipe, router)
        yield
    finally:
        for router in found:
            vars(router).pop("forward", None)
