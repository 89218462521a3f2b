"""One decoding step of a model, captured for one batch size and one capacity of the cache."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from . import graphs
from .attention import one_token_attention
from .fingerprint import fingerprint
from .joining import Joining
from .routers import fused_routers
from .static_cache import StaticCache

MASK = "attention_mask"
# A capture changes the model while it lasts, and no other thread may look at it meanwhile.
CAPTURING = threading.RLock()
# Rounding can tip a router's close choice, so this catches only a step that computes something else.
_MOST_ERROR = 0.25


def cache_name_of(inputs: Mapping[str, Any]) -> str:
    for name, value in inputs.items():
        if isinstance(value, Cache):
            return name
    raise NotImplementedError("it has no cache")


def signature_of(inputs: Mapping[str, Any]) -> Hashable:
    """What must be the same in every call that one graph serves."""
    facts: list[Hashable] = [
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(),
        torch.get_autocast_dtype("cuda"),
    ]
    for name, value in inputs.items():
        if name == MASK and (value is None or (isinstance(value, Tensor) and value.dim() == 2)):
            continue
        if isinstance(value, Tensor) and name != MASK:
            facts.append((name, value.shape, value.dtype, value.device))
        elif isinstance(value, Cache):
            facts.append(name)
        elif isinstance(value, int | float | str | None) and not (name.startswith("output_") and value):
            facts.append((name, value))
        else:
            raise NotImplementedError(f"it is given {name}")
    return tuple(facts)


@contextlib.contextmanager
def _sparing_modules(model: torch.nn.Module) -> Iterator[None]:
    """Some models keep recurrent state in their modules, which a rehearsal advances. That is undone, and refused."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    values = [(one, one.clone()) for module in model.modules() for one in vars(module).values() if torch.is_tensor(one)]
    try:
        yield
        if not all(torch.equal(*pair) for pair in values):
            raise NotImplementedError("a step changes a tensor of its modules")
    except BaseException:
        for table, before in tables:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.copy_(value)
        raise


class Step:
    """It holds nothing that would keep its model alive."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], capacity: int) -> None:
        """Leaves the model and its cache as they were. Raises whatever keeps the step from being captured."""
        if not model._can_set_attn_implementation():  # Older code may take the cache's capacity for its length.
            raise NotImplementedError("its attention does not use transformers' interface")
        self.signature, self._cache_name = signature_of(inputs), cache_name_of(inputs)
        self.cache = StaticCache(inputs[self._cache_name], capacity, model.config)
        self.cache.load(inputs[self._cache_name], inputs.get(MASK))
        self._tensors = {name: one.clone() for name, one in inputs.items() if isinstance(one, Tensor) and name != MASK}
        own = {**inputs, **self._tensors, self._cache_name: self.cache.for_model, MASK: self.cache.masks}

        def run() -> Any:
            # Weights that autocast has cached would be freed under the graph.
            with torch.autocast("cuda", enabled=torch.is_autocast_enabled(), cache_enabled=False):
                self.cache.begin_step()
                with fused_routers(model), one_token_attention(model), Joining():
                    output = model(**own)
                self.cache.end_step()
            return output

        def state() -> list[Any]:
            return [*fingerprint(model), *(tensor.data_ptr() for tensor in self.cache.tensors())]

        with CAPTURING, _sparing_modules(model):
            self._rehearsed: Tensor | None = graphs.rehearse(run, model.device).logits
            before = state()
            self._replay, self._output = graphs.capture(run, model.device)
            if state() != before:
                raise NotImplementedError("a step changes its Python state")
        self.bytes = sum(tensor.nbytes for tensor in self.cache.tensors())

    def agrees_with(self, logits: Tensor) -> bool:
        """With those that the model itself gives for the inputs that the step was made from."""
        assert self._rehearsed is not None
        own, theirs, self._rehearsed = self._rehearsed.float(), logits.float(), None
        kept = theirs.isfinite()  # Some models rule tokens out with an infinity.
        errors = (own - theirs).where(kept, 0).norm(dim=-1) / theirs.where(kept, 0).norm(dim=-1)
        return bool(errors.median() < _MOST_ERROR)

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        """The next call overwrites the logits."""
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])
        self._replay()
        self.cache.count_replay()
        cache, own = inputs[self._cache_name], self.cache.for_model
        return type(self._output)(**{name: cache if one is own else one for name, one in self._output.items()})
