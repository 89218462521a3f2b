"""Takes adapters off packed layers, or sets them aside while layers are packed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from ..._surgery import change_class
from ..experts import STACK_NAMES, is_experts
from ..grouped_experts import UnfusedMoE
from ..names import parent_of
from ..packed_experts import PackedLlama4Moe
from ..rules import scheme_of
from ..structure import replace_module
from .layers import adapt, chains_in, hand_back, packed_chains_in, unfuse, why_unsupported
from .plain_forms import decoded


def unpack_adapted(model: Any) -> None:
    """PEFT can then merge as it does in any model."""
    chains = packed_chains_in(model)
    for chain in (one for one in chains if getattr(getattr(one.base, "_hf_hook", None), "offload", False)):
        raise NotImplementedError(f"{chain.path} is offloaded by device_map; load the model without that to merge")
    for chain in chains:
        plain = decoded(chain.base, getattr(model, "dtype", torch.float32))
        vars(plain)["_merged_from"] = scheme_of(chain.base).format
        replace_module(chain.wrappers[-1], "base_layer", plain)
        hand_back(chain)
        if is_experts(chain.base) and type(block := model.get_submodule(parent_of(chain.path))) is PackedLlama4Moe:
            change_class(block, Llama4TextMoe)


def fuse_again(model: torch.nn.Module) -> None:
    for path in [path for path, module in model.named_modules() if isinstance(module, UnfusedMoE)]:
        unfused: Any = model.get_submodule(path)
        replace_module(model, path, unfused.fused())


def _why_unpackable(wrappers: list[Any], base: torch.nn.Module) -> str | None:
    own = dict(base.named_parameters(recurse=False))
    stacks = [name for name in STACK_NAMES if name in own] if is_experts(base) else []
    for name in (name for name, parameter in own.items() if parameter.requires_grad):
        return f"cannot train its {name}"
    return next(filter(None, (why_unsupported(wrapper, stacks) for wrapper in wrappers)), None)


@contextlib.contextmanager
def set_aside(model: Any) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Meanwhile the model has its own modules at their own paths, and its adapters return to whatever is there then.

    It gives the paths of the modules that PEFT trains whole, and why some others could not keep their adapters.
    """
    whole = {path: one for path, one in model.named_modules() if isinstance(one, AuxiliaryTrainingWrapper)}
    chains = [chain for chain in chains_in(model) if not chain.path.startswith(tuple(f"{path}." for path in whole))]
    causes = {chain.path: cause for chain in chains if (cause := _why_unpackable(chain.wrappers, chain.base))}
    for path, wrapper in whole.items():
        model.set_submodule(path, wrapper.original_module)
    for chain in chains:
        model.set_submodule(chain.path, chain.wrappers[-1]._modules["base_layer"])
        chain.wrappers[-1]._modules["base_layer"] = None  # Or the plain weights would outlive their packing.
    try:
        fuse_again(model)
        yield list(whole), causes
    finally:
        for path, wrapper in whole.items():
            model.set_submodule(path, wrapper)
        for chain in chains:
            chain.wrappers[-1]._modules["base_layer"] = model.get_submodule(chain.path)
            model.set_submodule(chain.path, chain.wrappers[0])
        for chain in packed_chains_in(model):
            adapt(chain)
        for chain in packed_chains_in(model):
            unfuse(chain.wrappers[-1])
