"""All that a captured step may have built in: addresses, and whatever the model's Python code decides by."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as every_module
from transformers import PreTrainedConfig

from ..._packed_module import PackedModule

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training", "_parameters", "_buffers"}
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device)


def _check_replayable(module: torch.nn.Module) -> None:
    """A replay would pass over a hook. transformers' own only collect outputs, when those are asked for."""
    own = vars(module)
    for hook in (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values()):
        if not str(getattr(hook, "__module__", "")).startswith("transformers."):
            raise NotImplementedError(f"a {type(module).__name__} has a hook")
    if "forward" in own or own.get("_compiled_call_impl") is not None:
        raise NotImplementedError(f"a {type(module).__name__} has a forward of its own, or is compiled")
    if type(module).__module__ == "blockscale.distributed":
        raise NotImplementedError("it is shared between ranks")


def fingerprint(model: torch.nn.Module) -> list[Any]:
    """Raises NotImplementedError, with the cause, for a model whose steps must not be replayed."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        raise NotImplementedError("every module has a hook")
    facts: list[Any] = []
    configs: set[int] = set()
    devices: set[torch.device] = set()

    def add(value: Any) -> None:
        if type(value) in _PLAIN:
            facts.append(value)
        elif isinstance(value, Tensor):
            if type(value) not in (Tensor, torch.nn.Parameter):
                raise NotImplementedError(f"it holds a {type(value).__name__}")
            facts.extend((value.data_ptr(), value.shape, value.dtype))
        elif isinstance(value, dict | list | tuple | set):
            facts.append(tuple(value) if isinstance(value, dict) else len(value))
            for item in value.values() if isinstance(value, dict) else value:
                add(item)
        elif isinstance(value, PreTrainedConfig) and id(value) not in configs:
            configs.add(id(value))
            add(vars(value))
        else:
            facts.append(id(value))

    for module in model.modules():
        _check_replayable(module)
        facts += id(module), type(module).forward
        devices.update(weight.device for weight in module._parameters.values() if weight is not None)
        if isinstance(module, PackedModule):
            facts += module._key, module.packed.data_ptr()
            devices.add(module.device)
        else:
            add({name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE})
    # Packages of kernels patch the functions that a model's file calls.
    for name in sorted({type(module).__module__ for module in model.modules()} & sys.modules.keys()):
        facts += filter(inspect.isfunction, vars(sys.modules[name]).values())
    if len(devices) > 1:
        raise NotImplementedError("it is on several devices")
    return facts
