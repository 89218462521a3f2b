"""Switches a whole model to MXFP8, and back for a while."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._formats import choose
from .._library import quantization_plan
from .._surgery import change_class, matches, warn_of_unmatched
from ._layers import GRAD_FORMATS, Linear, Trained, is_whole_blocks

# In a model that is not transformers', a "gate" or an "output" may be any layer.
_PLAINLY_ROUTERS_OR_HEADS = ("router", "*.router", "lm_head", "*.lm_head")


def _without_routers_and_heads(model: Any, modules: dict[str, Any]) -> dict[str, Any]:
    """transformers' models follow the rules of quantizing, so that what trains in MXFP8 is what is exported."""
    config = {"model_type": getattr(getattr(model, "config", None), "model_type", None)}
    if not config["model_type"]:
        return {path: module for path, module in modules.items() if not matches(path, _PLAINLY_ROUTERS_OR_HEADS)}
    entries = [{"name": path, "kind": "linear"} for path in modules]
    verdicts = quantization_plan(format="mxfp8", dialect="modelopt", config=config, modules=entries)["modules"]
    return {path: modules[path] for path, verdict in zip(modules, verdicts, strict=True) if not verdict["kept"]}


def swap_linears(
    model: torch.nn.Module, *, skip: Iterable[str] = (), fp8_format: str = "E4M3", fold: bool = True
) -> list[str]:
    """Makes a model's plain `torch.nn.Linear`s and transformers' experts train in MXFP8, in place. Gives their names.

    It leaves routers, heads, adapters, and whatever lies in a module that a glob in `skip` matches. Parameters, hooks
    and optimizers stay as they are.
    """
    choose(GRAD_FORMATS, fp8_format, "fp8_format")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    warn_of_unmatched(model, patterns, "skip", stacklevel=2)
    modules = {path: one for path, one in model.named_modules() if not matches(path, [*patterns, "*.lora_[AB]"])}
    modules = _without_routers_and_heads(model, modules)
    kinds: dict[str, type] = {
        path: Linear
        for path, module in modules.items()
        if type(module) is torch.nn.Linear
        and is_whole_blocks(module.in_features)
        and is_whole_blocks(module.out_features)
    }
    if any(kind.__module__.startswith("transformers.") for module in modules.values() for kind in type(module).__mro__):
        from .._transformers.mxfp8_experts import classes_for

        kinds |= classes_for(model, modules)
    for path, kind in kinds.items():
        change_class(modules[path], kind)
        vars(modules[path]).update(fp8_format=fp8_format, fold=fold)
    return [path for path in modules if path in kinds]


@contextlib.contextmanager
def unquantized(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile the model's MXFP8 layers multiply in their input's type, as PyTorch's own do."""
    layers = {module: module.quantizes for module in model.modules() if isinstance(module, Trained)}
    try:
        for layer in layers:
            layer.quantizes = False
        yield
    finally:
        for layer, before in layers.items():
            layer.quantizes = before
