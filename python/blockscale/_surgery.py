"""Names modules by glob, and changes them in place."""

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any

import torch


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the module's path, or a parent's."""
    return any(fnmatch.fnmatchcase(path, one) or fnmatch.fnmatchcase(path, f"{one}.*") for one in patterns)


def warn_of_unmatched(model: torch.nn.Module, patterns: Iterable[str], argument: str, stacklevel: int) -> None:
    for pattern in patterns:
        if not any(matches(path, [pattern]) for path, _ in model.named_modules()):
            message = f"{argument} has {pattern!r}, which matches no name in model.named_modules()"
            warnings.warn(message, stacklevel=stacklevel + 1)


def change_class(module: Any, kind: Any) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook has bound the old class's.
        module._old_forward = kind.forward.__get__(module)
