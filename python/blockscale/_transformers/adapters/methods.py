"""What becomes of PEFT's methods for a model with packed layers. Each takes the plain method and its arguments."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._packed_module import refuse_adapter, without_packed_state
from ..._surgery import change_class
from .. import qat
from ..layout import quantized_modules
from .injection import inject
from .layers import UNMERGEABLE, packed_chains_in, unfuse
from .removal import fuse_again, unpack_adapted

Method = Callable[..., Any]

_is_attaching = contextvars.ContextVar("is_attaching", default=False)


def _undoing(model: torch.nn.Module) -> Callable[[], None]:
    """Returns what gives the model back its present modules, their attributes, and its trainable parameters."""
    kinds = {module: type(module) for module in model.modules()}
    tables = [(one, one.copy()) for own in map(vars, kinds) for one in (own, *own.values()) if isinstance(one, dict)]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def undo() -> None:
        for module, kind in kinds.items():
            change_class(module, kind)
        for table, before in tables:
            table.clear()
            table.update(before)
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)

    return undo


@contextlib.contextmanager
def _whole_or_not_at_all(model: torch.nn.Module) -> Iterator[None]:
    """Loading an adapter includes injecting it, so only the outermost of these acts."""
    if _is_attaching.get():
        yield
        return
    undo, token = _undoing(model), _is_attaching.set(True)
    try:
        with without_packed_state():
            yield
    except BaseException:
        undo()
        raise
    finally:
        _is_attaching.reset(token)
    del undo  # It holds all the fused experts, and each must be freed in turn.
    for chain in packed_chains_in(model):
        unfuse(chain.wrappers[-1])


def inject_adapter(plain: Method, tuner: Any, model: Any, adapter_name: str, *given: Any, **named: Any) -> None:
    if next(qat.prepared(model), None):
        raise NotImplementedError(
            "model is prepared for quantization-aware training, which would round a merged adapter away; call "
            "quantize_model, and train the adapter on the packed model"
        )
    with _whole_or_not_at_all(model):
        inject(tuner, model, adapter_name, lambda: plain(tuner, model, adapter_name, *given, **named))


def from_pretrained(plain: Method, kind: type, model: Any, *given: Any, **named: Any) -> Any:
    with _whole_or_not_at_all(model):
        return plain(kind, model, *given, **named)


def load_adapter(plain: Method, model: Any, *given: Any, **named: Any) -> Any:
    """transformers' own loading passes by each module's, and only reports the keys that it could not place."""
    with _whole_or_not_at_all(model):
        report = plain(model, *given, **named)
        for path, _ in quantized_modules(model):
            refuse_adapter(getattr(report, "unexpected_keys", ()), (), f"{path.partition('.base_layer')[0]}.")
        return report


def save_pretrained(plain: Method, *given: Any, **named: Any) -> Any:
    with without_packed_state():
        return plain(*given, **named)


def merge_adapter(plain: Method, tuner: Any, *given: Any, **named: Any) -> Any:
    if packed_chains_in(tuner.model):  # PEFT would merge the plain layers before it came to these.
        raise NotImplementedError(UNMERGEABLE)
    return plain(tuner, *given, **named)


def merge_and_unload(plain: Method, tuner: Any, *given: Any, **named: Any) -> Any:
    unpack_adapted(tuner.model)
    return plain(tuner, *given, **named)


def unload(plain: Method, tuner: Any) -> Any:
    model = plain(tuner)
    fuse_again(model)
    return model
