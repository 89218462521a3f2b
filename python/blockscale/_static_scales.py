"""The calibrated global scales that `activations="nvfp4-static"` quantizes under."""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor

STATIC = "nvfp4-static"
OPTIONS = ("input_scale", "hidden_scale")
# The names of the tensors that hold one, and whether it divides.
DIVIDES = {"input_scale": False, "input_global_scale": True}


def checked(activations: str | None, **scales: float | None) -> dict[str, float]:
    """A module's options as its spec's fields, in which 0 means none."""
    for name, scale in scales.items():
        if activations != STATIC and scale is not None:
            raise ValueError(f"{name} is {scale}, but only activations={STATIC!r} takes one")
        if activations == STATIC and (scale is None or not 0 < scale < math.inf):
            raise ValueError(f"{name} is {scale}, but activations={STATIC!r} needs the calibrated one, above 0")
    return {name: float(scale or 0) for name, scale in scales.items()}


def largest(tensors: Iterable[tuple[str, Tensor]], owner: str) -> float:
    """Of a checkpoint's tensors, by their names. Matrices that share an input share the scale that holds all of it."""
    found = [
        (1 / tensor.double() if divides else tensor.double()).max().item()
        for name, tensor in tensors
        for suffix, divides in DIVIDES.items()
        if name.endswith(suffix)
    ]
    if not found:
        raise ValueError(f"activations is {STATIC!r}, but {owner} has no input_scale in the checkpoint; use 'nvfp4'")
    return max(found, key=lambda scale: math.inf if math.isnan(scale) else scale)


def of_experts(tensors: Mapping[str, Tensor], down: str, owner: str) -> dict[str, float]:
    """A layer's two options. `down` is in the names of the tensors that belong to its second product."""
    return {
        option: largest((one for one in tensors.items() if (down in one[0]) == is_down), owner)
        for option, is_down in zip(OPTIONS, (False, True), strict=True)
    }


def refuse_others(new: Mapping[str, Tensor], old: Mapping[str, Tensor], held: Mapping[str, float], down: str) -> None:
    """A module's scales are fixed, since captured graphs hold them. `new` and `old` are what state dicts carry."""
    stored = [name for name in new if name.endswith(tuple(DIVIDES))]
    for option, scale in held.items():
        names = [name for name in stored if len(held) == 1 or (down in name) == (option == "hidden_scale")]
        # A shard's own scales may all be below the layer's.
        if all(name in old and old[name].equal(new[name]) for name in names):
            continue
        found = largest(((name, new[name]) for name in names), "the state dict")
        if not math.isclose(found, scale, rel_tol=1e-6):
            raise ValueError(f"the state dict's {option} is {found}, but the module was made with {scale}")
