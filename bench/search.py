"""Finds a peer's fastest settings for a cell."""

import math
from collections.abc import Callable, Iterator, Sequence

from bench.contenders.base import Settings, Variant


def single_changes(variant: Variant) -> Iterator[Settings]:
    """The base with each choice in turn: together with the base, these use every kernel that a search can."""
    return (variant.base | {step: value} for step, values in variant.choices.items() for value in values)


def fastest(variants: Sequence[Variant], time_us: Callable[[Settings], float]) -> Settings | None:
    """Improves each variant a step at a time. `time_us` is infinite for settings that fail; None if all do."""
    best_us, best = math.inf, None
    for variant in variants:
        us, settings = time_us(variant.base), variant.base
        for step, values in variant.choices.items():
            for value in values:
                trial = settings | {step: value}
                if (trial_us := time_us(trial)) < us:
                    us, settings = trial_us, trial
        if us < best_us:
            best_us, best = us, settings
    return best
