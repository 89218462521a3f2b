"""What an expert computes between its two products, in PyTorch: for gradients, and for layers that are not packed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._library import TABLES


class Swiglu(NamedTuple):
    """A hidden value is `f(g) * (u + up_offset)`, with `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.

    By default `f(g)` is `g * sigmoid(alpha * g)`.
    """

    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


def _silu(g: Tensor, alpha: float) -> Tensor:
    return g * torch.sigmoid(alpha * g)


def _silu_derivative(g: Tensor, alpha: float) -> Tensor:
    sigmoid = torch.sigmoid(alpha * g)
    return sigmoid * (1 + alpha * g * (1 - sigmoid))


def _gelu_tanh(g: Tensor, _: float) -> Tensor:
    return torch.nn.functional.gelu(g, approximate="tanh")


def _gelu_tanh_derivative(g: Tensor, _: float) -> Tensor:
    derivative: Tensor = torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate="tanh")
    return derivative


class _Function(NamedTuple):
    value: Callable[[Tensor, float], Tensor]
    derivative: Callable[[Tensor, float], Tensor]


_ARITHMETIC = {
    "silu": _Function(_silu, _silu_derivative),
    "gelu_tanh": _Function(_gelu_tanh, _gelu_tanh_derivative),
}

FUNCTIONS: dict[str, int] = {row["name"]: row["value"] for row in TABLES["activation_functions"]}
# Our name for each function that a model's config or an engine may name.
FUNCTION_OF_CONFIG_NAME: dict[str, str] = {
    name: row["name"] for row in TABLES["activation_functions"] for name in row["config_names"]
}


class ExpertActivation(NamedTuple):
    function: str = "silu"
    swiglu: Swiglu = Swiglu()

    def options(self) -> dict[str, Any]:
        """The keyword arguments that give a `MoE` this activation."""
        return {"activation_function": self.function, "swiglu": self.swiglu}

    def apply(self, gate: Tensor, up: Tensor) -> Tensor:
        alpha, limit, up_offset = self.swiglu
        return _ARITHMETIC[self.function].value(gate.clamp(max=limit), alpha) * (up.clamp(-limit, limit) + up_offset)

    def derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden value's derivatives by the gate and by up."""
        alpha, limit, up_offset = self.swiglu
        function, g = _ARITHMETIC[self.function], gate.clamp(max=limit)
        by_gate = function.derivative(g, alpha) * (up.clamp(-limit, limit) + up_offset) * (gate <= limit)
        return by_gate, function.value(g, alpha) * (up.abs() <= limit)
