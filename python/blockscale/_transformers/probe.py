"""Runs a transformers module's own code beside the packed layer that is to replace it, on small made-up weights.

The probe needs none of the module's values, so it runs before anything is loaded or changed.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from .._formats import Expert, Quantized
from .._modules import QuantLinear
from .._ops import dequantize, quantize
from .experts import Call, Experts
from .gates import with_config_constants
from .names import parent_of
from .packed_experts import PackedLlama4Moe, pack_experts
from .structure import check_holds_only

_FORMAT = "mxfp8"
_WIDTH = 64
_TOLERANCE = 1e-3  # Both sides compute in float32 from the same values.
# The rows' magnitudes reach from an activation's curved part to beyond any clamp.
_MAGNITUDES = (0.1, 1.0, 3.0, 10.0, 100.0, 1000.0)


def _stand_in(module: Any, parameters: dict[str, Tensor | None]) -> Any:
    """The module's class and attributes, with other parameters."""
    other = object.__new__(type(module))
    vars(other).update(with_config_constants(module), _parameters=parameters, training=False)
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
    try:
        theirs, ours = module.forward(*inputs), packed.forward(*inputs)
    except Exception as error:
        return f"fails on the packed layer's arguments ({type(error).__name__}: {error})"
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        theirs, ours = theirs[0], ours[0]
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return "returns something other than the packed layer's one tensor"
    worst = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    return None if worst < _TOLERANCE else f"differs from the packed layer by {worst:.2g} (relative)"


def _with_made_up_values(module: Any, stacks: dict[str, Tensor | None], generator: torch.Generator) -> Any:
    """A stand-in that has these stacks. Its other tensors, such as a norm's weight, are near 1."""

    def made_up(tensors: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
        return {
            name: tensor if tensor is None or name in stacks else 1 + _normal(generator, *tensor.shape) / 4
            for name, tensor in tensors.items()
        }

    other = _stand_in(module, made_up(module._parameters) | stacks)
    other._buffers, other._forward_hooks, other._forward_pre_hooks = made_up(module._buffers), {}, {}
    other._modules = {
        name: child and _with_made_up_values(child, {}, generator) for name, child in module._modules.items()
    }
    return other


def _block_mismatch(block: Any, theirs: Any, packed: torch.nn.Module, rows: Tensor, weights: Tensor) -> str | None:
    """Llama 4's block does the weighing, so it is probed too, with a router that gives each row its best expert."""
    scores = weights * (weights == weights.amax(1, keepdim=True))
    blocks = [_stand_in(block, {}), object.__new__(PackedLlama4Moe)]
    for one, experts in zip(blocks, (theirs, packed), strict=True):
        vars(one).update(vars(blocks[0]), hidden_dim=rows.shape[1], top_k=1, num_experts=weights.shape[1])
        one._modules = {"experts": experts, "router": lambda _: (scores, weights), "shared_expert": torch.zeros_like}
    return _mismatch(blocks[0], blocks[1], rows)


def _experts_mismatch(module: Any, block: Any, layer: Experts) -> str | None:
    generator, count = torch.Generator().manual_seed(0), layer.experts
    weights = {name: [_weight(generator, *shape) for _ in range(count)] for name, shape in layer.shapes().items()}
    biases = {name: _normal(generator, count, rows) for name, (rows, _) in layer.shapes().items() if layer.has_bias}
    stacks: dict[str, Tensor | None] = {}
    for name, matrices in weights.items():
        stack = torch.stack([dequantize(matrix, torch.float32) for matrix in matrices])
        stacks |= {name: layer.oriented(stack), f"{name}_bias": biases.get(name)}
    theirs = _with_made_up_values(module, stacks, generator)
    if hasattr(module, "config"):
        theirs.config = copy.copy(module.config)
        vars(theirs.config)["_experts_implementation_internal"] = "eager"

    def expert(id: int) -> Expert:
        return Expert.from_parts(
            [
                (weights[name][id].part(rows), biases[name][id, rows] if biases else None)
                for name, rows in layer.places()
            ]
        )

    packed = pack_experts(theirs, layer, list(map(expert, range(count))), dtype=torch.float32)
    rows = _rows(generator, layer.hidden)
    factors = 0.2 + _normal(generator, len(rows), count).abs()
    if layer.call is Call.ALL_ROWS:
        theirs.hidden_size = layer.hidden
        return _block_mismatch(block, theirs, packed, rows, factors)
    if layer.call is Call.ALL_EXPERTS:
        theirs.n_shared_experts = count
        return _mismatch(theirs, packed, rows, factors)
    return _mismatch(theirs, packed, rows, (torch.arange(len(rows))[:, None] + torch.arange(count)) % count, factors)


def _refuse(module: torch.nn.Module, path: str, mismatch: str | None) -> None:
    if mismatch is not None:
        raise NotImplementedError(f"{path} is a {type(module).__name__}, whose own forward {mismatch} on a probe")


@torch.no_grad()
def probe_experts(model: Any, path: str, layer: Experts) -> None:
    module, block = model.get_submodule(path), model.get_submodule(parent_of(path))
    layer = layer._replace(experts=min(layer.experts, 2))
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        mismatch = _experts_mismatch(module, block, layer._replace(hidden=_WIDTH, intermediate=_WIDTH // 2))
        if mismatch is not None:  # Its code may rely on its real sizes.
            mismatch = _experts_mismatch(module, block, layer)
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
