"""Copies of small modules with made-up values, on which their own code shows what they compute."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

Finding = TypeVar("Finding")


def takes_one_tensor(module: torch.nn.Module) -> bool:
    """Whether its class's `forward` is all that it has, and takes nothing else."""
    is_plain = not module._modules and "forward" not in vars(module)
    return is_plain and len(inspect.signature(type(module).forward).parameters) == 2


def tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def stand_in(module: torch.nn.Module, tensors: dict[str, Tensor]) -> Any:
    other = object.__new__(type(module))
    vars(other).update(vars(module), _parameters=module._parameters | tensors, _buffers={}, training=False)
    return other


def once_for_each_kind(probe: Callable[[Any], Finding | None]) -> Callable[[Any], Finding | None]:
    """Runs a probe on the CPU, once for all the modules of one class, shape and settings. An error finds nothing."""
    findings: dict[Hashable, Finding | None] = {}

    @functools.wraps(probe)
    def find(module: torch.nn.Module) -> Finding | None:
        settings = ((name, value) for name, value in vars(module).items() if isinstance(value, int | float | str))
        shapes = ((name, tensor.shape) for name, tensor in tensors_of(module).items())
        if (kind := (type(module), *settings, *shapes)) not in findings:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
                try:
                    findings[kind] = probe(module)
                except Exception:
                    findings[kind] = None
        return findings[kind]

    return find
