"""Layers on frozen, packed weights."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ._activations import FUNCTIONS, ExpertActivation, Situ, Swiglu
from ._autograd import call, needs_backward
from ._formats import Device, Expert, Matrix, Part, Quantized, choose, format_of
from ._ops import OPS, quantize, route, router_arguments
from ._packed_module import PackedModule, common_fields
from ._packing import GemmSpec, MoeSpec, make_plan

_linear, _linear_no_grad = OPS.linear.default, OPS.linear.no_grad
_moe, _moe_no_grad = OPS.moe.default, OPS.moe.no_grad
_moe_from_logits = OPS.moe_from_logits.no_grad


def _shape_of(weight: Matrix, name: str) -> tuple[int, int]:
    if not hasattr(weight, "divides"):
        raise TypeError(f"{name} is a {type(weight).__name__}, but must be Quantized; see blockscale.quantize")
    if len(shape := weight.shape) != 2:
        raise ValueError(f"{name} is {list(shape)}, but must be a matrix")
    return shape[0], shape[1]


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
    named = expert if isinstance(expert, Expert) else Expert(*expert)
    for at in range(named.gate is None, 3):
        weight: Any = named[at]
        if not isinstance(weight, Quantized) or weight.codes.ndim != 2:  # Far quicker than its whole shape.
            _shape_of(weight, f"{name}.{Expert._fields[at]}")
    if named.gate is None and named.gate_bias is not None:
        raise ValueError(f"{name} has a gate_bias, but no gate")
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
        input_scale: float | None = None,
        dialect: str | None = None,
    ) -> None:
        in_features, out_features = _size(in_features, "in_features"), _size(out_features, "out_features")
        fields = common_fields(format, dtype, bias, activations, input_scale=input_scale)
        spec = GemmSpec(**fields, n=out_features, k=in_features, groups=0)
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
        output: Tensor = call(op, input, None, self._buffers["packed"], self._key)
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
        input_scale: float | None = None,
        dialect: str | None = None,
    ) -> None:
        in_features, out_features = _size(in_features, "in_features"), _size(out_features, "out_features")
        if (groups := _size(groups, "groups")) < 1:
            raise ValueError(f"groups is {groups}, but must be at least 1")
        fields = common_fields(format, dtype, bias, activations, input_scale=input_scale)
        spec = GemmSpec(**fields, n=out_features, k=in_features, groups=groups)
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
        output: Tensor = call(op, input, group_sizes, self._buffers["packed"], self._key)
        return output

    def extra_repr(self) -> str:
        shape = f"{self.groups}, {self.in_features}, {self.out_features}"
        return f"{shape}, bias={self._spec.has_bias}, format={self.format!r}"


def as_swiglu(swiglu: Any) -> Swiglu:
    """A plain tuple serves too."""
    values = swiglu if isinstance(swiglu, tuple | list) else [getattr(swiglu, name, None) for name in Swiglu._fields]
    if len(values) != 3 or not all(isinstance(value, SupportsFloat) for value in values):
        raise TypeError(f"swiglu is {swiglu!r}, but must be Swiglu(alpha, limit, up_offset), of numbers")
    return Swiglu(*values)


def _as_situ(situ: Any) -> Situ:
    if (
        not isinstance(situ, tuple | list)
        or len(situ) not in (1, 2)
        or not all(isinstance(one, SupportsFloat) for one in situ)
    ):
        raise TypeError(f"situ is {situ!r}, but must be Situ(beta, linear_beta), of numbers")
    return Situ(*map(float, situ))


class MoE(PackedModule):
    """The weighted sum of each token's experts, plus the shared one. An id outside the layer adds nothing."""

    _spec: MoeSpec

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
        situ: Situ | None = None,
        gated: bool = True,
        clamp_after: bool = False,
        weights_on_input: bool = False,
        shared_format: str | None = None,
        shared_limit: float | None = None,
        device: Device | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activations: str | None = None,
        input_scale: float | None = None,
        hidden_scale: float | None = None,
        dialect: str | None = None,
        part_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        experts, hidden = _size(experts, "experts"), _size(hidden, "hidden")
        intermediate = _size(intermediate, "intermediate")
        shared_intermediate = _size(shared_intermediate, "shared_intermediate")
        if len(part_names) != 3 or len(set(part_names)) != 3:
            raise ValueError(f"part_names is {part_names!r}, but must be three different names")
        swiglu = as_swiglu(swiglu)
        if swiglu.alpha == 0 or not swiglu.limit > 0:
            raise ValueError(f"swiglu is {swiglu}, but alpha may not be 0, and the limit must be above it")
        if shared_limit is not None and not shared_limit > 0:
            raise ValueError(f"shared_limit is {shared_limit}, but must be above 0")
        betas = Situ(0.0) if situ is None else _as_situ(situ)
        spec = MoeSpec(
            **common_fields(format, dtype, bias, activations, input_scale=input_scale, hidden_scale=hidden_scale),
            experts=experts,
            hidden=hidden,
            intermediate=intermediate,
            shared_intermediate=shared_intermediate,
            alpha=float(swiglu.alpha),
            limit=0.0 if swiglu.limit == math.inf else float(swiglu.limit),
            up_offset=float(swiglu.up_offset),
            function=choose(FUNCTIONS, activation_function, "activation_function"),
            gated=bool(gated),
            clamp_after=bool(clamp_after),
            weights_on_input=bool(weights_on_input),
            situ_beta=betas.beta,
            situ_linear_beta=betas.linear_beta,
            shared_format=0 if shared_format in (None, format) else format_of(str(shared_format)).number,
            shared_limit=float(shared_limit or 0),
        )
        make_plan(spec, torch.device("cpu"))  # Before anything of that length is made.
        owners = [*map(str, range(experts)), *["shared"] * (shared_intermediate > 0)]
        parts = part_names[-spec.matrices_per_expert :]
        super().__init__(spec, [f"{owner}.{part}." for owner in owners for part in parts], device, dialect)
        self.experts, self.hidden, self.intermediate = experts, hidden, intermediate
        self.shared_intermediate, self.swiglu = shared_intermediate, swiglu

    @property
    def activation_function(self) -> str:
        return self._spec.function

    @property
    def gated(self) -> bool:
        return self._spec.gated

    @classmethod
    def from_weights(cls, experts: Sequence[Expert], shared: Expert | None = None, **options: Any) -> "MoE":
        experts, shared = as_experts(experts, shared)
        up = experts[0].up
        intermediate, hidden = up.shape
        every = [*experts, *([shared] if shared else [])]
        options = {"gated": experts[0].gate is not None} | with_device(up, options)
        module = cls(
            len(experts),
            hidden,
            intermediate,
            any(bias is not None for expert in every for bias in expert[3:]),
            format=up.format,
            shared_intermediate=shared.up.shape[0] if shared else 0,
            shared_format=shared.up.format if shared else None,
            **options,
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
        for at, expert in enumerate(every):
            if (expert.gate is not None) != self.gated:
                name, has = f"experts[{at}]" if at < self.experts else "shared", "no" if self.gated else "a"
                raise ValueError(f"{name} has {has} gate, but the module has gated={self.gated}")
        self._set_parts([part for expert in every for part in expert.parts()])

    def get_weights(self) -> tuple[list[Expert], Expert | None]:
        """Copies of the routed experts and of the shared one, on the CPU."""
        every = [Expert.from_parts(parts) for parts in self._spec.by_expert(self._parts())]
        return every[: self.experts], every[-1] if self.shared_intermediate else None

    def kernel(self, tokens: int, top_k: int) -> str:
        return self._weights(_size(top_k, "top_k")).kernel(_size(tokens, "tokens"))

    def forward(
        self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor, shared_weights: Tensor | None = None
    ) -> Tensor:
        """`shared_weights` has a factor of the shared expert's output for each token."""
        if input.dtype is not self._dtype:
            input = self._autocast(input)
        requires_grad = input.requires_grad or topk_weights.requires_grad
        if shared_weights is not None and shared_weights.requires_grad:
            requires_grad = True
        op = _moe if needs_backward(requires_grad) else _moe_no_grad
        output: Tensor = call(op, input, topk_ids, topk_weights, self._buffers["packed"], self._key, shared_weights)
        return output

    def from_logits(
        self,
        input: Tensor,
        logits: Tensor,
        top_k: int,
        router: str = "softmax_topk",
        *,
        shared_weights: Tensor | None = None,
        **choices: Any,
    ) -> Tensor:
        """The layer on `blockscale.route(logits, top_k, router, **choices)`. For a few tokens it spares a launch."""
        if input.dtype is not self._dtype:
            input = self._autocast(input)
        if needs_backward(any(one is not None and one.requires_grad for one in (input, logits, shared_weights))):
            return MoE.forward(self, input, *route(logits, top_k, router, **choices), shared_weights)
        routing = logits, top_k, *router_arguments(router, **choices)
        output: Tensor = call(_moe_from_logits, input, self._buffers["packed"], self._key, shared_weights, *routing)[0]
        return output

    def extra_repr(self) -> str:
        shape = f"{self.experts}, {self.hidden}, {self.intermediate}, bias={self._spec.has_bias}"
        shared = f", shared_intermediate={self.shared_intermediate}" if self.shared_intermediate else ""
        usual, own = ExpertActivation().options(), self._spec.activation().options()
        changed = "".join(f", {name}={value!r}" for name, value in own.items() if value != usual[name])
        return f"{shape}, format={self.format!r}{shared}{changed}"
