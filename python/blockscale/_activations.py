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
    return g * torch.sigmoid(alpha * g)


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

    def _clamped(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        """The function's value under the clamp, and where the clamp leaves it free."""
        limit, function = self.swiglu.limit, _ARITHMETIC[self.function].value
        if not self.clamp_after:
            return function(gate.clamp(max=limit), self._parameter()), gate <= limit
        value = function(gate, self._parameter())
        return value.clamp(max=limit), value <= limit

    def _parameter(self) -> float:
        return self.situ.beta if self.situ else self.swiglu.alpha

    def _factor(self, up: Tensor) -> Tensor:
        up = up.clamp(-self.swiglu.limit, self.swiglu.limit)
        return (
            _capped(up, self.situ.linear_beta) if self.situ and self.situ.linear_beta else up
        ) + self.swiglu.up_offset

    def apply(self, products: Sequence[Tensor]) -> Tensor:
        """`products` are the gate's and up's, or up's alone if there is no gate."""
        value = self._clamped(products[0])[0]
        return value * self._factor(products[1]) if self.gated else value

    def derivatives(self, products: Sequence[Tensor]) -> list[Tensor]:
        """The hidden value's derivative by each of them."""
        value, is_free = self._clamped(products[0])
        slope = _ARITHMETIC[self.function].derivative(products[0], self._parameter()) * is_free
        if not self.gated:
            return [slope]
        up = products[1]
        by_up = value * (up.abs() <= self.swiglu.limit)
        if self.situ and self.situ.linear_beta:
            by_up = by_up * (1 - torch.tanh(up / self.situ.linear_beta) ** 2)
        return [slope * self._factor(up), by_up]
