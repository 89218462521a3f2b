"""The unquantized module that a packed one stands for: with its shapes alone, or with its values."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ... import distributed
from ..._modules import MoE, QuantLinear
from ..._ops import dequantize
from ..experts import JOINED_STACKS, Experts
from ..fp8 import Fp8Experts, Fp8Linear
from ..grouped_experts import GroupedExperts, SplitExperts
from ..structure import bare_copy

LINEARS = (QuantLinear, Fp8Linear, distributed.ColumnParallelLinear, distributed.RowParallelLinear)
EXPERTS = (MoE, SplitExperts, Fp8Experts, distributed.ExpertParallelMoE, distributed.TensorParallelMoE)


def why_unadaptable(module: Any) -> str | None:
    if isinstance(module, distributed._Parallel):
        return "is shared between ranks; load the model without `parallel`"
    if isinstance(module, Fp8Experts):
        return "is FP8 that no kernel takes"
    if isinstance(module, EXPERTS) and not hasattr(module, "_replaced"):
        return "does not know the layout of transformers' stacks; load the model with blockscale.from_pretrained"
    return None


def layer_of(experts: Any) -> Experts:
    return experts._replaced.layer  # type: ignore[no-any-return]


def valueless(like: Any, *shape: int) -> Tensor:
    """It takes no memory, and whatever is computed from it is NaN."""
    one = torch.full((), math.nan, dtype=getattr(like, "dtype", torch.float32), device=like.device)
    return one.expand(shape)


def _linear(weight: Tensor, bias: Tensor | None) -> torch.nn.Linear:
    plain = torch.nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    for name, value in (("weight", weight), ("bias", bias)):
        plain._parameters[name] = None if value is None else Parameter(value, requires_grad=False)
    return plain


def stack_shapes(layer: Experts) -> dict[str, tuple[int, ...]]:
    """As transformers holds the stacks and their biases."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (rows, cols) in layer.shapes().items():
        shapes[name] = (layer.experts, cols, rows) if layer.is_transposed else (layer.experts, rows, cols)
        shapes |= {f"{name}_bias": (layer.experts, rows)} if layer.has_bias else {}
    return shapes


def _experts(module: Any, stacks: dict[str, Tensor]) -> Any:
    plain = bare_copy(module._replaced.module)
    if isinstance(module, GroupedExperts):
        plain._parameters.update(module._parameters)
        plain._buffers.update(module._buffers)
    plain._parameters.update({name: Parameter(stack, requires_grad=False) for name, stack in stacks.items()})
    return plain


def outline(module: Any) -> Any:
    """One that takes no adapter gets any shapes, since it only has to be found."""
    if why_unadaptable(module):
        if isinstance(module, LINEARS):
            return torch.nn.Linear(1, 1, bias=False, device="meta").requires_grad_(False)
        plain = torch.nn.Module()
        for name in (*JOINED_STACKS, "up_proj"):
            plain.register_parameter(name, Parameter(torch.empty(2, 1, 1), requires_grad=False))
        return plain
    if isinstance(module, EXPERTS):
        shapes = stack_shapes(layer_of(module))
        return _experts(module, {name: valueless(module, *shape) for name, shape in shapes.items()})
    has_bias = module._spec.has_bias if isinstance(module, QuantLinear) else "bias" in module._kinds
    rows, cols = module.out_features, module.in_features
    return _linear(valueless(module, rows, cols), valueless(module, rows) if has_bias else None)


@torch.no_grad()
def decoded(module: Any, dtype: torch.dtype) -> torch.nn.Module:
    """`dtype` is for a module that has none of its own."""
    if isinstance(module, Fp8Linear):
        return _linear(*module.decoded(dtype))
    parts, dtype = module._parts(module.device), module.dtype
    if isinstance(module, QuantLinear):
        ((weight, bias),) = parts
        return _linear(dequantize(weight, dtype), None if bias is None else bias.to(dtype))
    layer = layer_of(module)
    stacks = {
        name: torch.empty(shape, dtype=dtype, device=module.device) for name, shape in stack_shapes(layer).items()
    }
    places = layer.places()
    for at, (weight, bias) in enumerate(parts):
        id, (name, rows) = at // len(places), places[at % len(places)]
        layer.oriented(stacks[name])[id, rows] = dequantize(weight, dtype)
        if bias is not None:
            stacks[f"{name}_bias"][id, rows] = bias
    return _experts(module, stacks)  # type: ignore[no-any-return]
