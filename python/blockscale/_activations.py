"""What an expert computes between its two products, in PyTorch: for gradients, and for layers that are not packed."""

import math
from collections.abc import Callable, Sequence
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


class Situ(NamedTuple):
    """`f(g)` is `beta * tanh(g / beta) * sigmoid(g)`. Unless `linear_beta` is 0, it caps `u` in the same way."""

    beta: float
    linear_beta: float = 0.0


def _capped(values: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(values / cap)


def _silu(g: Tensor, alpha: float) -> Tensor:
    return torch.nn.functional.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g)


def _silu_derivative(g: Tensor, alpha: float) -> Tensor:
    sigmoid = torch.sigmoid(alpha * g)
    return sigmoid * (1 + alpha * g * (1 - sigmoid))


def _situ_derivative(g: Tensor, beta: float) -> Tensor:
    sigmoid, tanh = torch.sigmoid(g), torch.tanh(g / beta)
    return sigmoid * (1 - tanh**2 + beta * tanh * (1 - sigmoid))


class _Function(NamedTuple):
    """Each takes the gate, and the function's alpha or beta."""

    value: Callable[[Tensor, float], Tensor]
    derivative: Callable[[Tensor, float], Tensor]


def _gelu(approximate: str) -> _Function:
    return _Function(
        lambda g, _: torch.nn.functional.gelu(g, approximate=approximate),
        lambda g, _: torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=approximate),
    )


_ARITHMETIC = {
    "silu": _Function(_silu, _silu_derivative),
    "gelu_tanh": _gelu("tanh"),
    "gelu": _gelu("none"),
    "relu2": _Function(lambda g, _: g.relu().square(), lambda g, _: 2 * g.relu()),
    "situ": _Function(lambda g, beta: _capped(g, beta) * torch.sigmoid(g), _situ_derivative),
}

FUNCTIONS: dict[str, int] = {row["name"]: row["value"] for row in TABLES["activation_functions"]}


class ExpertActivation(NamedTuple):
    function: str = "silu"
    swiglu: Swiglu = Swiglu()
    gated: bool = True
    clamp_after: bool = False
    weights_on_input: bool = False
    situ: Situ | None = None

    def options(self) -> dict[str, Any]:
        """The keyword arguments that give a `MoE` this activation."""
        options = self._asdict()
        return {"activation_function": options.pop("function")} | options

    # Each step is a pass over memory in training, so those that change nothing are left out.
    def _at_most(self, values: Tensor) -> Tensor:
        return values if self.swiglu.limit == math.inf else values.clamp(max=self.swiglu.limit)

    def _value(self, gate: Tensor) -> Tensor:
        function = _ARITHMETIC[self.function].value
        if self.clamp_after:
            return self._at_most(function(gate, self._parameter()))
        return function(self._at_most(gate), self._parameter())

    def _parameter(self) -> float:
        return self.situ.beta if self.situ else self.swiglu.alpha

    def _factor(self, up: Tensor) -> Tensor:
        if self.swiglu.limit != math.inf:
            up = up.clamp(-self.swiglu.limit, self.swiglu.limit)
        if self.situ and self.situ.linear_beta:
            up = _capped(up, self.situ.linear_beta)
        return up + self.swiglu.up_offset if self.swiglu.up_offset else up

    def apply(self, products: Sequence[Tensor]) -> Tensor:
        """`products` are the gate's and up's, or up's alone if there is no gate."""
        value = self._value(products[0])
        return value * self._factor(products[1]) if self.gated else value

    def derivatives(self, products: Sequence[Tensor]) -> list[Tensor]:
        """The hidden value's derivative by each of them."""
        gate, function = products[0], _ARITHMETIC[self.function]
        bounded = function.value(gate, self._parameter()) if self.clamp_after else gate
        slope = function.derivative(gate, self._parameter()) * (bounded <= self.swiglu.limit)
        if not self.gated:
            return [slope]
        up = products[1]
        by_up = self._value(gate) * (up.abs() <= self.swiglu.limit)
        if self.situ and self.situ.linear_beta:
            by_up = by_up * (1 - torch.tanh(up / self.situ.linear_beta) ** 2)
        return [slope * self._factor(up), by_up]
