"""Lets PEFT adapt packed layers, whichever of the two packages is imported first.

PEFT has no registry for other layers than its own, so a few of its methods are wrapped. A model without our layers
passes straight through them.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from ._packed_module import SpelledState


def _is_ours(model: object) -> bool:
    """Whether it has packed layers, or is prepared for quantization-aware training."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(isinstance(one, SpelledState) or "_rounds_weights" in vars(one) for one in modules)


def wrap(owner: type, name: str, replacement: str) -> None:
    """For a call on our models, that function of `adapters/methods.py` gets the method and its arguments."""
    if (found := inspect.getattr_static(owner, name, None)) is None:
        return
    plain = getattr(found, "__func__", found)

    @functools.wraps(plain)
    def method(*given: Any, **named: Any) -> Any:
        if not any(map(_is_ours, (*given[:2], named.get("model")))):
            return plain(*given, **named)
        methods = importlib.import_module("blockscale._transformers.adapters.methods")
        return getattr(methods, replacement)(plain, *given, **named)

    setattr(owner, name, classmethod(method) if isinstance(found, classmethod) else method)


def _install(peft: Any) -> None:
    for name in ("inject_adapter", "merge_adapter", "merge_and_unload", "unload"):
        wrap(peft.tuners.tuners_utils.BaseTuner, name, name)
    for name in ("from_pretrained", "load_adapter", "save_pretrained"):
        wrap(peft.PeftModel, name, name)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing PEFT takes seconds, so that is left to the programs that use it."""

    _is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "peft" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and hasattr(module, "PeftModel"):
                    _install(module)

            spec.loader.exec_module = execute_and_install
        return spec  # type: ignore[no-any-return]


def install() -> None:
    if hasattr(sys.modules.get("peft"), "PeftModel"):
        _install(sys.modules["peft"])
    else:
        sys.meta_path.insert(0, _AfterImport())
