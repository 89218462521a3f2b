"""Finds which of the fused activations a module of experts computes, by trying each against the module's own code."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import FUNCTIONS, ExpertActivation, Situ, Swiglu

_TOLERANCE = 1e-5  # A clamp at 10 moves SiLU by 5e-5 if it comes after it and not before.


def with_config_constants(module: Any) -> dict[str, Any]:
    """The module's attributes. Some versions of transformers give gpt-oss constants where its config has values."""
    own: dict[str, Any] = dict(vars(module))
    if type(module).__name__ != "GptOssExperts":
        return own
    given = {name: getattr(module.config, f"swiglu_{name}", None) for name in ("alpha", "limit")}
    return own | {name: value for name, value in given.items() if value}


def own_activation(module: Any, kind: Any, products: Sequence[Tensor], interleaves: bool) -> Tensor:
    """Runs the code that the class `kind` has between its two products."""
    if len(products) == 2 and hasattr(kind, "_apply_gate"):
        joined: Tensor = kind._apply_gate(module, torch.stack(list(products), -1 if interleaves else -2).flatten(-2))
        return joined
    activated: Tensor = module.act_fn(products[0])
    return activated * products[1] if len(products) == 2 else activated


def _numbers(module: Any, words: str) -> list[float]:
    """The positive numbers that the module and those within it hold under a name that matches."""
    found = (value for owner in module.modules() for name, value in vars(owner).items() if re.search(words, name))
    return list(dict.fromkeys(float(value) for value in found if type(value) in (int, float) and value > 0))


def _candidates(module: Any, gated: bool) -> Iterator[ExpertActivation]:
    """The simplest come first."""
    limits = [(math.inf, False), *itertools.product(_numbers(module, "limit"), (False, True))]
    for (limit, after), offset in itertools.product(limits, (0.0, 1.0) if gated else (0.0,)):
        plain = ExpertActivation(swiglu=Swiglu(1.0, limit, offset), gated=gated, clamp_after=after)
        yield from (
            plain._replace(function=name) for name in FUNCTIONS if name != "situ" and (gated or name == "relu2")
        )
        if gated:
            yield from (plain._replace(swiglu=Swiglu(alpha, limit, offset)) for alpha in _numbers(module, "alpha"))
            betas = _numbers(module, "beta|cap")
            yield from (
                plain._replace(function="situ", situ=Situ(*pair)) for pair in itertools.product(betas, [0.0, *betas])
            )


@torch.no_grad()
def find_activation(module: Any, gated: bool, interleaves: bool, width: int) -> ExpertActivation | None:
    """None if it is none of them, or if the module's code needs values that the module holds."""
    if any(True for child in module.children() for _ in (*child.parameters(), *child.buffers())):
        return None
    stand_in = object.__new__(type(module))
    vars(stand_in).update(with_config_constants(module))
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        magnitudes = torch.logspace(-2, 4, 40, dtype=torch.float32)
        values = torch.cat([magnitudes, -magnitudes])
        pairs = torch.cartesian_prod(values, values[::3])
        count = -(-len(pairs) // width) * width
        # The code may rely on the real width, and mixing a row's values must show.
        gate, up = (column.view(-1, width) for column in pairs[torch.arange(count) % len(pairs)].T.contiguous())
        products = [gate, up] if gated else [gate]
        try:
            theirs = own_activation(stand_in, type(module), [product.clone() for product in products], interleaves)
        except Exception:  # The probe of the whole module will say why.
            return None
        if theirs.shape != gate.shape:
            return None
        allowed = _TOLERANCE * (theirs.abs() + 0.1 * (1 + up.abs()))
        for candidate in _candidates(stand_in, gated):
            if ((candidate.apply(products) - theirs).abs() <= allowed).all():
                return candidate
    return None
