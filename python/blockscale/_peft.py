"""Lets PEFT adapt packed layers, whichever of the two packages is imported first.

PEFT has no registry for other layers than its own, so a few of its methods are wrapped. A model without packed layers
passes straight through them.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from ._packed_module import SpelledState, without_packed_state


def _is_packed(model: torch.nn.Module) -> bool:
    return any(isinstance(module, SpelledState) for module in model.modules())


def _wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the method that it replaces as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        if (plain := getattr(owner, name, None)) is not None:
            setattr(owner, name, functools.wraps(plain)(lambda *given, **named: wrapper(plain, *given, **named)))

    return replace


def _install(peft: Any) -> None:
    tuner_class = peft.tuners.tuners_utils.BaseTuner

    @_wrap(tuner_class, "inject_adapter")
    def inject(plain: Any, tuner: Any, model: Any, adapter_name: str, *given: Any, **named: Any) -> Any:
        call = functools.partial(plain, tuner, model, adapter_name, *given, **named)
        if not _is_packed(model):
            return call()
        from ._transformers.adapters.injection import inject

        return inject(tuner, model, adapter_name, call)

    @_wrap(tuner_class, "merge_and_unload")
    def merge_and_unload(plain: Any, tuner: Any, *given: Any, **named: Any) -> Any:
        if _is_packed(tuner.model):
            from ._transformers.adapters.removal import unpack_adapted

            unpack_adapted(tuner.model)
        return plain(tuner, *given, **named)

    @_wrap(tuner_class, "unload")
    def unload(plain: Any, tuner: Any) -> Any:
        if _is_packed(model := plain(tuner)):
            from ._transformers.adapters.removal import fuse_again

            fuse_again(model)
        return model

    @_wrap(peft.PeftModel, "save_pretrained")
    def save_pretrained(plain: Any, *given: Any, **named: Any) -> Any:
        with without_packed_state():
            return plain(*given, **named)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing PEFT takes seconds, so that is left to the programs that use it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "peft":
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                if hasattr(module, "PeftModel") and module.__name__ == name:
                    _install(module)

            spec.loader.exec_module = execute_and_install
        return spec  # type: ignore[no-any-return]


def install() -> None:
    if hasattr(sys.modules.get("peft"), "PeftModel"):
        _install(sys.modules["peft"])
    else:
        sys.meta_path.insert(0, _AfterImport())
