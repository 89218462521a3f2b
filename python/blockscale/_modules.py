"""Layers on frozen, packed weights."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ._activations import FUNCTIONS, Swiglu
from ._autograd import needs_backward
from ._formats import Device, Expert, Matrix, Part, Quantized, choose
from ._ops import OPS, quantize
from ._packed_module import PackedModule, common_fields
from ._packing import GemmSpec, MoeSpec, by_expert, make_plan

_linear, _linear_no_grad = OPS.linear.default, OPS.linear.no_grad
_moe, _moe_no_grad = OPS.moe.default, OPS.moe.no_grad


def _shape_of(weight: Matrix, name: str) -> tuple[int, int]:
    if not hasattr(weight, "divides"):
        raise TypeError(f"{name} is a {type(weight).__name__}, but must be Quantized; see blockscale.quantize")
    if len(weight.shape) != 2:
        raise ValueError(f"{name} is {list(weight.shape)}, but must be a matrix")
    return weight.shape[0], weight.shape[1]


def _size(value: int, name: str) -> int:
    """The library checks the range, but ctypes would wrap a number that 64 bits do not hold."""
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if abs(size) >= 2**63:
        raise ValueError(f"{name} is {size}, which is out of range")
    return size


def _check_list(items: object, name: str, kind: str) -> None:
    if isinstance(items, Tensor | Expert) or not hasattr(items, "__len__"):
        raise TypeError(f"{name} is one {type(items).__name__}, but must be a list of {kind}")


def _as_expert(expert: object, name: str) -> Expert:
    if not isinstance(expert, tuple | list) or not 3 <= len(expert) <= 6:
        raise TypeError(f"{name} is a {type(expert).__name__}, but must be Expert(gate, up, down), with any biases")
    named = Expert(*expert)
    for part, weight in zip(Expert._fields, named[:3], strict=False):
        _shape_of(weight, f"{name}.{part}")
    return named


def as_experts(experts: Sequence[Expert], shared: Expert | None) -> tuple[list[Expert], Expert | None]:
    """Plain tuples serve too."""
    _check_list(experts, "experts", "Expert")
    if not experts:
        raise ValueError("experts is empty")
    routed = [_as_expert(expert, f"experts[{at}]") for at, expert in enumerate(experts)]
    return routed, None if shared is None else _as_expert(shared, "shared")


def with_device(weight: Matrix, options: dict[str, Any]) -> dict[str, Any]:
    return {"device": weight.codes.device if isinstance(weight, Quantized) else None} | options


class QuantLinear(PackedModule):
    """`input @ weight.T + bias`. It has no weights until `set_weights` or `load_state_dict` gives it some."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str,
        device: Device | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activations: str | None = None,
        dialect: str | None = None,
    ) -> None:
        in_features, out_features = _size(in_features, "in_features"), _size(out_features, "out_features")
        spec = GemmSpec(**common_fields(format, dtype, bias, activations), n=out_features, k=in_features, groups=0)
        super().__init__(spec, [""], device, dialect)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_weights(cls, weight: Matrix, bias: Tensor | None = None, **options: Any) -> "QuantLinear":
        rows, cols = _shape_of(weight, "weight")
        module = cls(cols, rows, bias is not None, format=weight.format, **with_device(weight, options))
        module.set_weights(weight, bias)
        return module

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str, *, recipe: str | None = None, **options: Any
    ) -> "QuantLinear":
        weight = quantize(linear.weight, format, recipe=recipe)
        return cls.from_weights(weight, linear.bias, **{"dtype": linear.weight.dtype} | options)

    def set_weights(self, weight: Matrix, bias: Tensor | None = None) -> None:
        """Any that it has are replaced in place, so a captured graph uses the new ones."""
        self._set_parts([Part(weight, bias)])

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "a QuantLinear has no 'weight', since it is packed; call get_weights, or if a model's code reads it, "
                "leave this layer out with quantize_model's ignore="
            )
        return super().__getattr__(name)

    def get_weights(self) -> tuple[Quantized, Tensor | None]:
        """Copies, on the CPU."""
        return self._parts()[0]

    def kernel(self, rows: int) -> str:
        return self._weights().kernel(_size(rows, "rows"))

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype is not self._dtype:
            input = self._autocast(input)
        op = _linear if needs_backward(input.requires_grad) else _linear_no_grad
        output: Tensor = op(input, None, self._buffers["packed"], self._key)
        return output

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self._spec.has_bias}, format={self.format!r}"


class GroupedLinear(PackedModule):
    """The first `group_sizes[0]` rows times the first weight, and so on."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        format: str,
        device: Device | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activations: str | None = None,
        dialect: str | None = None,
    ) -> None:
        in_features, out_features = _size(in_features, "in_features"), _size(out_features, "out_features")
        if (groups := _size(groups, "groups")) < 1:
            raise ValueError(f"groups is {groups}, but must be at least 1")
        spec = GemmSpec(**common_fields(format, dtype, bias, activations), n=out_features, k=in_features, groups=groups)
        make_plan(spec, torch.device("cpu"))  # Before anything of that length is made.
        super().__init__(spec, [f"{group}." for group in range(groups)], device, dialect)
        self.groups, self.in_features, self.out_features = groups, in_features, out_features

    @classmethod
    def from_weights(
        cls, weights: Sequence[Matrix], biases: Sequence[Tensor] | Tensor | None = None, **options: Any
    ) -> "GroupedLinear":
        _check_list(weights, "weights", "matrices, one for each group")
        if not weights:
            raise ValueError("weights is empty")
        rows, cols = _shape_of(weights[0], "weights[0]")
        options = with_device(weights[0], options)
        module = cls(len(weights), cols, rows, biases is not None, format=weights[0].format, **options)
        module.set_weights(weights, biases)
        return module

    def set_weights(self, weights: Sequence[Matrix], biases: Sequence[Tensor] | Tensor | None = None) -> None:
        _check_list(weights, "weights", "matrices, one for each group")
        if biases is not None and len(biases) != len(weights):
            raise ValueError(f"biases has {len(biases)} entries, but weights has {len(weights)}")
        self._set_parts([Part(weight, None if biases is None else biases[at]) for at, weight in enumerate(weights)])

    def get_weights(self) -> list[tuple[Quantized, Tensor | None]]:
        return self._parts()

    def kernel(self, rows: int) -> str:
        return self._weights().kernel(_size(rows, "rows"))

    def forward(self, input: Tensor, group_sizes: Tensor) -> Tensor:
        if input.dtype is not self._dtype:
            input = self._autocast(input)
        op = _linear if needs_backward(input.requires_grad) else _linear_no_grad
        if group_sizes.dtype is torch.int64:  # The kernels take int32, to which a plain cast would wrap.
            group_sizes = group_sizes.clamp(0, 2**31 - 1)
        output: Tensor = op(input, group_sizes, self._buffers["packed"], self._key)
        return output

    def extra_repr(self) -> str:
        shape = f"{self.groups}, {self.in_features}, {self.out_features}"
        return f"{shape}, bias={self._spec.has_bias}, format={self.format!r}"


def _as_swiglu(swiglu: Any) -> Swiglu:
    """A plain tuple serves too."""
    values = swiglu if isinstance(swiglu, tuple | list) else [getattr(swiglu, name, None) for name in Swiglu._fields]
    if len(values) != 3 or not all(isinstance(value, SupportsFloat) for value in values):
        raise TypeError(f"swiglu is {swiglu!r}, but must be Swiglu(alpha, limit, up_offset), of numbers")
    return Swiglu(*values)


class MoE(PackedModule):
    """The weighted sum of each token's experts, plus the shared one. An id outside the layer adds nothing."""

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        bias: bool = False,
        *,
        format: str,
        shared_intermediate: int = 0,
        activation_function: str = "silu",
        swiglu: Swiglu = Swiglu(),  # noqa: B008 (It is immutable.)
        device: Device | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activations: str | None = None,
        dialect: str | None = None,
        part_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        experts, hidden = _size(experts, "experts"), _size(hidden, "hidden")
        intermediate = _size(intermediate, "intermediate")
        shared_intermediate = _size(shared_intermediate, "shared_intermediate")
        if len(part_names) != 3 or len(set(part_names)) != 3:
            raise ValueError(f"part_names is {part_names!r}, but must be three different names")
        swiglu = _as_swiglu(swiglu)
        if swiglu.alpha == 0 or not swiglu.limit > 0:
            raise ValueError(f"swiglu is {swiglu}, but alpha may not be 0, and the limit must be above it")
        spec = MoeSpec(
            **common_fields(format, dtype, bias, activations),
            experts=experts,
            hidden=hidden,
            intermediate=intermediate,
            shared_intermediate=shared_intermediate,
            alpha=float(swiglu.alpha),
            limit=0.0 if swiglu.limit == math.inf else float(swiglu.limit),
            up_offset=float(swiglu.up_offset),
            function=choose(FUNCTIONS, activation_function, "activation_function"),
        )
        make_plan(spec, torch.device("cpu"))  # Before anything of that length is made.
        owners = [*map(str, range(experts)), *["shared"] * (shared_intermediate > 0)]
        super().__init__(spec, [f"{owner}.{part}." for owner in owners for part in part_names], device, dialect)
        self.experts, self.hidden, self.intermediate = experts, hidden, intermediate
        self.shared_intermediate, self.swiglu = shared_intermediate, swiglu

    @property
    def activation_function(self) -> str:
        assert isinstance(self._spec, MoeSpec)
        return self._spec.function

    @classmethod
    def from_weights(cls, experts: Sequence[Expert], shared: Expert | None = None, **options: Any) -> "MoE":
        experts, shared = as_experts(experts, shared)
        gate = experts[0].gate
        intermediate, hidden = gate.shape
        every = [*experts, *([shared] if shared else [])]
        module = cls(
            len(experts),
            hidden,
            intermediate,
            any(bias is not None for expert in every for bias in expert[3:]),
            format=gate.format,
            shared_intermediate=shared.gate.shape[0] if shared else 0,
            **with_device(gate, options),
        )
        module.set_weights(experts, shared)
        return module

    def set_weights(self, experts: Sequence[Expert], shared: Expert | None = None) -> None:
        """Any that it has are replaced in place, so a captured graph uses the new ones."""
        experts, shared = as_experts(experts, shared)
        if len(experts) != self.experts:
            raise ValueError(f"experts has {len(experts)} entries, but the module has {self.experts}")
        if (shared is not None) != (self.shared_intermediate > 0):
            given = "missing" if shared is None else "given"
            raise ValueError(f"shared is {given}, but shared_intermediate is {self.shared_intermediate}")
        every = [*experts, *([shared] if shared else [])]
        self._set_parts([part for expert in every for part in map(Part, expert[:3], expert[3:])])

    def get_weights(self) -> tuple[list[Expert], Expert | None]:
        """Copies of the routed experts and of the shared one, on the CPU."""
        triples = by_expert(self._parts())
        every = [Expert(gate[0], up[0], down[0], gate[1], up[1], down[1]) for gate, up, down in triples]
        return every[: self.experts], every[-1] if self.shared_intermediate else None

    def kernel(self, tokens: int, top_k: int) -> str:
        return self._weights(_size(top_k, "top_k")).kernel(_size(tokens, "tokens"))

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if input.dtype is not self._dtype:
            input = self._autocast(input)
        op = _moe if needs_backward(input.requires_grad or topk_weights.requires_grad) else _moe_no_grad
        output: Tensor = op(input, topk_ids, topk_weights, self._buffers["packed"], self._key)
        return output

    def extra_repr(self) -> str:
        shape = f"{self.experts}, {self.hidden}, {self.intermediate}, bias={self._spec.has_bias}"
        shared = f", shared_intermediate={self.shared_intermediate}" if self.shared_intermediate else ""
        function = f", activation_function={self.activation_function!r}" if self.activation_function != "silu" else ""
        return f"{shape}, format={self.format!r}{shared}{function}"
