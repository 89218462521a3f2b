"""Gives a model's RMSNorms our kernel, where PyTorch would launch eight."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._autograd import needs_backward
from ..._ops import OPS
from .stand_ins import once_for_each_kind, stand_in, takes_one_tensor, tensors_of

_rms_norm = OPS.rms_norm.no_grad


class FusedNorm:
    """Goes before a norm's own class, whose code still runs on the CPU, for gradients and under a compiler."""

    _recipe: tuple[type, str, bool]  # That class, its name for epsilon, and whether it multiplies by 1 + weight.
    weight: Tensor

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if len(arguments) == 1 and not torch.compiler.is_compiling() and _kernel_takes(arguments[0], self.weight):
            return _rms_norm(arguments[0], self.weight, getattr(self, self._recipe[1]), self._recipe[2])
        return super().forward(*arguments, **named)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return new_norm, self._recipe, vars(self)


def _runs_on(input: Tensor) -> bool:
    return input.is_cuda


def _kernel_takes(input: Any, weight: Tensor) -> bool:
    if type(input) is not Tensor or type(weight) is not torch.nn.Parameter or not _runs_on(input):
        return False
    if input.dtype is not weight.dtype or input.dtype is torch.float64 or input.shape[-1:] != weight.shape:
        return False
    return not (torch.is_grad_enabled() and needs_backward(input.requires_grad or weight.requires_grad))


@functools.cache
def _fused_class(kind: type, epsilon_name: str, zero_centered: bool) -> type:
    """It has the old one's name, by which transformers and its users tell norms."""
    own = {"_recipe": (kind, epsilon_name, zero_centered), "__module__": kind.__module__}
    return type(kind.__name__, (FusedNorm, kind), own)


# Pickled models name this function.
def new_norm(*recipe: Any) -> Any:
    return object.__new__(_fused_class(*recipe))


@once_for_each_kind
def _class_for(module: Any) -> type | None:
    generator = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(4, len(module.weight), generator=generator, dtype=torch.float32)
    for name in ("variance_epsilon", "eps"):
        if isinstance(epsilon := getattr(module, name, None), float) and epsilon > 0:
            input = torch.stack([rows[0] * epsilon**0.5, rows[1] + 1, rows[2] * 1e3])
            theirs = stand_in(module, {"weight": weight}).forward(input.clone())
            for zero_centered in (False, True):
                if torch.allclose(_rms_norm(input, weight, epsilon, zero_centered), theirs, 1e-4, 1e-5):
                    own: Any = type(module)
                    return _fused_class(own, name, zero_centered)
    return None


def fuse_norms(model: torch.nn.Module) -> None:
    for module in model.modules():
        if "RMSNorm" in type(module).__name__ and not isinstance(module, FusedNorm) and takes_one_tensor(module):
            fused = _class_for(module) if tensors_of(module).keys() == {"weight"} else None
            module.__class__ = fused or type(module)
