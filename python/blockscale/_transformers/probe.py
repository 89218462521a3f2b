"""Runs a transformers module's own code beside the packed layer that is to replace it, on small made-up weights.

The probe needs none of the module's values, so it runs before anything is loaded or changed.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from .._formats import Expert, Quantized
from .._modules import MoE, QuantLinear
from .._ops import dequantize, quantize
from .experts import Experts, is_gpt_oss
from .structure import check_holds_only

_FORMAT = "mxfp8"
_WIDTH = 64
_TOLERANCE = 1e-3  # Both sides compute in float32 from the same values.
# The rows' magnitudes reach from an activation's curved part to beyond any clamp.
_MAGNITUDES = (0.1, 1.0, 3.0, 10.0, 100.0, 1000.0)


def _stand_in(module: Any, parameters: dict[str, Tensor | None]) -> Any:
    """The module's class and attributes, with other parameters."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), _parameters=parameters, training=False)
    vars(other).pop("forward", None)  # accelerate's hook is bound to the real module.
    return other


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    """transformers changes the default dtype while it builds a model."""
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _weight(generator: torch.Generator, rows: int, cols: int) -> Quantized:
    return quantize(_normal(generator, rows, cols) / cols**0.5, _FORMAT)


def _rows(generator: torch.Generator, cols: int) -> Tensor:
    return _normal(generator, len(_MAGNITUDES), cols) * torch.tensor(_MAGNITUDES, dtype=torch.float32)[:, None]


def _mismatch(module: Any, packed: torch.nn.Module, *inputs: Tensor) -> str | None:
    ours = packed(*inputs)
    try:
        theirs = module.forward(*inputs)
    except Exception as error:
        return f"fails on the packed layer's arguments ({type(error).__name__}: {error})"
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return "returns something other than the packed layer's one tensor"
    worst = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    return None if worst < _TOLERANCE else f"differs from the packed layer by {worst:.2g} (relative)"


def _experts_mismatch(module: Any, layer: Experts, hidden: int, width: int) -> str | None:
    generator, count = torch.Generator().manual_seed(0), min(layer.experts, 2)
    gate_rows, up_rows = (slice(width), slice(width, None)) if layer.gate_rows.step is None else layer[-2:]
    gate_ups = [_weight(generator, 2 * width, hidden) for _ in range(count)]
    downs = [_weight(generator, hidden, width) for _ in range(count)]
    first, second = (_normal(generator, count, rows) for rows in (2 * width, hidden))
    experts = []
    for id in range(count):
        biases = [first[id, gate_rows], first[id, up_rows], second[id]] if layer.has_bias else []
        experts.append(Expert(gate_ups[id].part(gate_rows), gate_ups[id].part(up_rows), downs[id], *biases))
    packed = MoE.from_weights(experts, dtype=torch.float32, **layer.activation.options())

    parameters: dict[str, Tensor | None] = {}
    for name, weights, bias in (("gate_up_proj", gate_ups, first), ("down_proj", downs, second)):
        stack = torch.stack([dequantize(weight, torch.float32) for weight in weights])
        parameters |= {
            name: stack.mT if module.is_transposed else stack,
            f"{name}_bias": bias if layer.has_bias else None,
        }
    theirs = _stand_in(module, parameters)
    theirs.config = copy.copy(module.config)
    vars(theirs.config)["_experts_implementation_internal"] = "eager"
    if is_gpt_oss(module):
        theirs.alpha, theirs.limit, _ = layer.activation.swiglu
    ids = (torch.arange(len(_MAGNITUDES))[:, None] + torch.arange(count)) % count
    return _mismatch(theirs, packed, _rows(generator, hidden), ids, 0.2 + _normal(generator, *ids.shape).abs())


def _refuse(module: torch.nn.Module, path: str, mismatch: str | None) -> None:
    if mismatch is not None:
        raise NotImplementedError(f"{path} is a {type(module).__name__}, whose own forward {mismatch} on a probe")


@torch.no_grad()
def probe_experts(module: Any, path: str, layer: Experts) -> None:
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        mismatch = _experts_mismatch(module, layer, _WIDTH, _WIDTH // 2)
        if mismatch is not None:  # Its code may rely on its real sizes.
            mismatch = _experts_mismatch(module, layer, layer.hidden, layer.intermediate)
    _refuse(module, path, mismatch)


@torch.no_grad()
def probe_linear(module: torch.nn.Linear, path: str) -> None:
    check_holds_only(module, path, ["weight", "bias"], [])
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        weight = _weight(generator, _WIDTH, _WIDTH)
        bias = None if module.bias is None else _normal(generator, _WIDTH)
        theirs = _stand_in(module, {"weight": dequantize(weight, torch.float32), "bias": bias})
        packed = QuantLinear.from_weights(weight, bias, dtype=torch.float32)
        _refuse(module, path, _mismatch(theirs, packed, _rows(generator, _WIDTH)))
