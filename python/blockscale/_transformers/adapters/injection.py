"""Has PEFT attach its adapters to outlines of the unquantized layers, and then puts the packed ones back.

So it chooses the same layers, and gives the adapters the same names and shapes, as in the unquantized model.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import LoraModel
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists

from .layers import adapt, chains_in, hand_back, packed_chains_in, why_unsupported
from .plain_forms import EXPERTS, LINEARS, layer_of, outline, why_unadaptable

_MARK = "_outline_of"  # It holds the packed layer's path, and survives a copy.
# The others, such as PiSSA and LoftQ, read or change the layer's own weights.
_INITS_WITHOUT_WEIGHTS = (True, False, "gaussian", "orthogonal", "eva", "nora")


def _children(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[torch.nn.Module, str, str, Any]]:
    """Each parent, name, path and module, without what lies inside packed layers."""
    for name, child in list(module._modules.items()):
        if child is not None:
            yield module, name, prefix + name, child
            if not isinstance(child, LINEARS + EXPERTS):
                yield from _children(child, f"{prefix}{name}.")


def _refuse(path: str, cause: str | None) -> None:
    if cause is not None:
        raise NotImplementedError(f"{path} is packed, and {cause}")


def _check_init(tuner: Any, model: Any, config: Any, paths: list[str]) -> None:
    """It comes first, since what such a method does to the plain layers' weights could not be undone."""
    if (init := getattr(config, "init_lora_weights", True)) not in _INITS_WITHOUT_WEIGHTS:
        config = tuner._prepare_adapter_config(copy.deepcopy(config), tuner.get_model_config(model))
        config = _maybe_include_all_linear_layers(config, model)
        for path in paths:
            if check_target_module_exists(config, path):
                _refuse(path, f"has no weights for init_lora_weights={init!r} to work on")


def _check_outcome(tuner: Any, model: Any, packed: dict[Any, Any]) -> None:
    for *_, module in _children(model):
        if (path := vars(module).get(_MARK)) is None:
            continue
        if module not in packed:
            _refuse(path, "cannot be copied, as modules_to_save and layer_replication do")
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and name not in packed[module]._parameters:
                _refuse(path, f"cannot train its {name}; set the config's bias to 'none'")
        if any(packed[module]._modules.get(name, child) is not child for name, child in module._modules.items()):
            _refuse(path, "takes no adapter on the modules inside it")
    for chain in chains_in(model):
        if (module := packed.get(chain.base)) is not None:
            _refuse(chain.path, why_unadaptable(module))
            stacks = layer_of(module).stacks if isinstance(module, EXPERTS) else ()
            for wrapper in chain.wrappers:
                _refuse(chain.path, why_unsupported(wrapper, stacks))
            if not isinstance(tuner, LoraModel):
                _refuse(chain.path, f"takes only LoRA, and not a {type(tuner).__name__}'s adapters")


def inject(tuner: Any, model: Any, adapter_name: str, call: Callable[[], None]) -> None:
    """`call` is PEFT's own injection. If this raises, the caller must restore the model's modules."""
    for chain in packed_chains_in(model):
        hand_back(chain)
    outlines: dict[Any, Any] = {}
    for parent, name, path, module in _children(model):
        if isinstance(module, LINEARS + EXPERTS):
            if module not in outlines:
                outlines[module] = outline(module).train(module.training)
                vars(outlines[module])[_MARK] = path.replace(".base_layer", "")
            parent._modules[name] = outlines[module]
    packed = {plain: module for module, plain in outlines.items()}
    _check_init(tuner, model, tuner.peft_config[adapter_name], [vars(plain)[_MARK] for plain in packed])
    call()
    _check_outcome(tuner, model, packed)
    for parent, name, _, module in _children(model):
        parent._modules[name] = packed.get(module, module)
    for chain in packed_chains_in(model):
        adapt(chain)
