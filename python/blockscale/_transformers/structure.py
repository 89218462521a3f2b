"""What a module holds, and what its code does with its linear layers."""

import ast
import fnmatch
import functools
import inspect
import operator
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.fx
from transformers import GenerationMixin, PreTrainedModel, activations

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
SET_BY_ACCELERATE = ("forward", "_old_forward", "_hf_hook")


def _refuse_for(what: str, module: torch.nn.Module, path: str) -> None:
    raise NotImplementedError(f"{path} is a {type(module).__name__} with {what}, which a packed layer has no place for")


def check_holds_only(module: torch.nn.Module, path: str, tensors: Collection[str], children: Collection[str]) -> None:
    """A packed layer would drop anything else."""
    others = [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in tensors]
    others += [name for name, _ in module.named_children() if name not in children]
    if others:
        _refuse_for(others[0], module, path)
    check_own_forward(module, path)


def check_own_forward(module: torch.nn.Module, path: str) -> None:
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate's hook moves to the packed layer.
        _refuse_for("a forward of its own", module, path)


def holds_adapter(model: torch.nn.Module) -> bool:
    """Whether PEFT has wrapped any of its modules, or its experts are still split for an adapter."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper", "UnfusedMoE") for kind in kinds)


def bare_copy(module: torch.nn.Module) -> Any:
    """It has the module's class, attributes, tensors and children in tables of its own, and none of its hooks."""
    other = object.__new__(type(module))
    vars(other).update({name: value for name, value in vars(module).items() if name not in SET_BY_ACCELERATE})
    torch.nn.Module.__init__(other)
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(other)[table].update(vars(module)[table])
    other.training = module.training
    return other


def replace_module(model: torch.nn.Module, path: str, new: torch.nn.Module) -> None:
    """The old module's hooks go to the new one, and their handles still remove them."""
    old = model.get_submodule(path)
    vars(new).update({name: value for name, value in vars(old).items() if name.startswith(("_forward_", "_backward_"))})
    new._is_full_backward_hook = old._is_full_backward_hook
    if hook := getattr(old, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    model.set_submodule(path, new.train(old.training))


# Their source is long to parse, and knows no model's layers.
_GENERIC = {*PreTrainedModel.__mro__, GenerationMixin}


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


def _weights_in(node: ast.AST, skipped: tuple[str, ...]) -> Iterator[str]:
    """Globs for the layers whose `weight` is read: `a.b` for `self.a.b.weight`, and `*.a.b` for `block.a.b.weight`.

    Initialisers do not count, nor do the branches whose test starts as `skipped`.
    """
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.FunctionDef(name=name) if "init" in name or name.endswith("reset_parameters"):
            return
        case ast.If(test=test, orelse=otherwise) if ast.unparse(test).startswith(skipped):
            children = list(otherwise)
        case ast.Attribute(value=owner, attr="weight"):
            root, *names = ast.unparse(owner).rpartition("]")[2].split(".")
            if root == "self" or len(names) > 1:
                yield "*." * (root != "self") + ".".join(names)
    for child in children:
        yield from _weights_in(child, skipped)


@functools.cache
def _weights_read_by(owner: type, in_training: bool) -> frozenset[str]:
    # BLOOM reads its weights only to imitate the rounding of the cluster that trained it.
    skipped = ("self.pretraining_tp > 1",) + ("self.training",) * (not in_training)
    try:
        return frozenset(_weights_in(ast.parse(textwrap.dedent(inspect.getsource(owner))), skipped))
    except (OSError, TypeError, SyntaxError):  # There is no source to read.
        return frozenset()


def is_read_directly(model: torch.nn.Module, path: str, in_training: bool) -> bool:
    """Whether a module around the layer uses its `weight`, as Mamba's mixer does. A packed layer has none."""
    parts = path.split(".")
    for depth in range(len(parts)):
        classes = type(model.get_submodule(".".join(parts[:depth]))).__mro__
        owners = [owner for owner in classes if owner.__module__.partition(".")[0] != "torch" and owner not in _GENERIC]
        globs = [glob for owner in owners for glob in _weights_read_by(owner, in_training)]
        if any(fnmatch.fnmatchcase(".".join(parts[depth:]), glob) for glob in globs):
            return True
    return False
