"""What a module's code does with its linear layers."""

import operator
from typing import Any

import torch
import torch.fx
from transformers import activations

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
ELEMENTWISE_MODULES = (
    torch.nn.GELU,
    torch.nn.ReLU,
    torch.nn.SiLU,
    activations.GELUActivation,
    activations.GELUTanh,
    activations.NewGELUActivation,
    activations.QuickGELUActivation,
    activations.ReLUSquaredActivation,
    activations.SiLUActivation,
)
ELEMENTWISE_CALLS = (operator.mul, operator.add, torch.nn.functional.silu, "clamp")


class _Shallow(torch.fx.Tracer):
    def is_leaf_module(self, *_: Any) -> bool:
        return True


def is_elementwise_mlp(module: torch.nn.Module) -> bool:
    """Whether gate's and up's outputs go only into down, each column by itself. Gemma 3n and BitNet mix them."""
    try:
        graph = _Shallow().trace(module)
    except Exception:  # Its code branches on a tensor, or does something else that cannot be followed.
        return False
    sliced: set[torch.fx.Node] = set()
    for node in graph.nodes:
        child = node.target if node.op == "call_module" else None
        inputs = set(node.all_input_nodes)
        if child in MLP_NAMES[:2] and not inputs & sliced:
            sliced.add(node)
        elif child == MLP_NAMES[2]:
            if not inputs <= sliced:
                return False
        elif inputs & sliced:
            known = (
                type(module.get_submodule(child)) in ELEMENTWISE_MODULES if child else node.target in ELEMENTWISE_CALLS
            )
            if not (known and inputs <= sliced):
                return False
            sliced.add(node)
    return bool(sliced)
