"""Makes `generate` replay a CUDA graph for each token. Its own loop still samples, streams and stops."""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
import transformers

from ..._packed_module import PackedModule
from .attention import SEGMENT_KEYS
from .fingerprint import fingerprint
from .static_cache import check_cache, length_of
from .step import CAPTURING, MASK, Step, cache_name_of, signature_of

_log = logging.getLogger("blockscale.generate")

_MOST_KEPT_STEPS = 4
_MOST_KEPT_BYTES = 1 << 30
_LEAST_STEPS = 4  # A capture takes as long as this many steps without a graph.
_LEAST_ROOM = 1024


class _Kept:
    """What later calls can use, for as long as the model stays the same."""

    def __init__(self, model: Any, fingerprint: list[Any]) -> None:
        steps: list[Step] = []  # The latest is last. One that is in use is not here.
        self.fingerprint, self.steps, self.refused = fingerprint, steps, set[Hashable]()
        # A model that moves is packed anew, and its graphs must not stay behind on the GPU.
        packed = next(module.packed for module in model.modules() if isinstance(module, PackedModule))
        self._watch = weakref.ref(packed, lambda _: steps.clear())


_kept: "weakref.WeakKeyDictionary[Any, _Kept]" = weakref.WeakKeyDictionary()
_generating: list[int] = []  # The thread of every call that is under way, with any model.


@contextlib.contextmanager
def _under_way() -> Iterator[None]:
    with CAPTURING:
        _generating.append(threading.get_ident())
    try:
        yield
    finally:
        _generating.remove(threading.get_ident())


def _capacity_for(length: int, steps: int) -> int:
    """It has room for the call, or if that is long, for a part of it. Calls of like lengths get the same."""
    wanted = length + min(steps, max(_LEAST_ROOM, length // 4))
    unit = max(SEGMENT_KEYS, 1 << max(wanted.bit_length() - 3, 0))
    return -(-wanted // unit) * unit


class _Decoding:
    """Stands in for the model in one call's loop."""

    def __init__(self, model: Any, most_steps: int) -> None:
        self._model, self._steps_left = model, most_steps + 1  # It counts the step that is under way.
        self._step: Step | None = None
        self._cache: Any = None  # The cache that the step has taken over.
        self._kept: _Kept | None = None
        self._has_given_up = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        self._steps_left -= 1
        if not self._has_given_up:
            try:
                if self._is_ready(inputs) or self._take_over(inputs):
                    assert self._step is not None
                    return self._step(inputs)
            except NotImplementedError as cause:
                self._give_up(cause)
        return self._model(**inputs) if self._has_given_up else self._capture_and_run(inputs)

    def _give_up(self, cause: object) -> None:
        _log.info("%s decodes without a CUDA graph: %s", type(self._model).__name__, cause)
        self._has_given_up = True
        self.finish()

    def _is_ready(self, inputs: Mapping[str, Any]) -> bool:
        if self._step is None or self._cache is not inputs[cache_name_of(inputs)]:
            return False
        return self._step.cache.length < self._step.cache.capacity and self._step.signature == signature_of(inputs)

    def _capacity(self, inputs: Mapping[str, Any]) -> int:
        return _capacity_for(length_of(inputs[cache_name_of(inputs)]), max(self._steps_left, 1))

    def _take_over(self, inputs: Mapping[str, Any]) -> bool:
        """With the step that was just captured, or one from an earlier call. False if there is none."""
        signature, cache = signature_of(inputs), inputs[cache_name_of(inputs)]
        is_fresh = self._step is not None and self._cache is None and self._step.signature == signature
        if not is_fresh or self._step is None or length_of(cache) >= self._step.cache.capacity:
            self.finish()
            check_cache(cache, self._model.config)
            self._step = self._kept_step(signature, self._capacity(inputs))
        if self._step is None:
            return False
        mask, length = inputs.get(MASK), length_of(cache)
        if mask is not None and mask.shape[1] != length + 1:
            raise NotImplementedError("its attention mask does not have a column for each token")
        self._step.cache.take_over(cache, mask)
        self._cache = cache
        return True

    def _kept_step(self, signature: Hashable, capacity: int) -> Step | None:
        with CAPTURING:
            model = self._model
            kept = _kept.pop(model, None)
            now = fingerprint(model)
            self._kept = _kept[model] = kept if kept is not None and kept.fingerprint == now else _Kept(model, now)
            if signature in self._kept.refused:
                raise NotImplementedError("an earlier call found that it cannot be captured")
            for step in reversed(self._kept.steps):
                if step.signature == signature and capacity <= step.cache.capacity <= 2 * capacity:
                    self._kept.steps.remove(step)
                    return step
        return None

    def _capture_and_run(self, inputs: Mapping[str, Any]) -> Any:
        """The model itself takes this step, and so checks the captured one."""
        assert self._kept is not None
        if self._steps_left < _LEAST_STEPS:
            self._give_up("too few tokens are left")
            return self._model(**inputs)
        try:
            with CAPTURING:
                # No thread can draw random numbers on a GPU during a capture, so this waits for a step alone.
                if set(_generating) == {threading.get_ident()}:
                    self._step = Step(self._model, inputs, self._capacity(inputs))
        except Exception as error:  # Any fault of the model's own is raised by its step below.
            if not isinstance(error, torch.OutOfMemoryError):
                self._kept.refused.add(signature_of(inputs))
            self._give_up(repr(error))
        output = self._model(**inputs)
        if self._step is not None and not self._step.agrees_with(output.logits):
            self._step = None
            self._give_up("a captured step gives other logits")
        return output

    def finish(self) -> None:
        step, cache, self._step, self._cache = self._step, self._cache, None, None
        if step is None or self._kept is None:
            return
        is_kept = step.bytes <= _MOST_KEPT_BYTES
        if cache is not None:
            step.cache.give_back(cache, may_share=not is_kept)
        with CAPTURING:
            steps = self._kept.steps
            steps += [step] * is_kept
            while len(steps) > _MOST_KEPT_STEPS or sum(one.bytes for one in steps) > _MOST_KEPT_BYTES:
                del steps[0]


def _is_on_gpu(model: Any) -> bool:
    return bool(model.device.type == "cuda")


def _may_replay(model: Any, config: Any, synced_gpus: bool) -> bool:
    if config.disable_compile or synced_gpus or model.training or model.config.is_encoder_decoder:
        return False
    if config.is_assistant or config.max_length is None or not _is_on_gpu(model):
        return False
    return any(isinstance(module, PackedModule) for module in model.modules())


def install() -> None:
    """transformers has no hook for a step, so its loop is wrapped. Every other model passes straight through."""
    plain = transformers.GenerationMixin._sample

    @functools.wraps(plain)
    @_under_way()
    def sample(model: Any, *arguments: Any, **options: Any) -> Any:
        config = options.get("generation_config")
        if config is None or not _may_replay(model, config, options.get("synced_gpus", False)):
            return plain(model, *arguments, **options)
        decoding = _Decoding(model, config.max_length - arguments[0].shape[1] - 1)
        try:
            return plain(decoding, *arguments, **options)
        finally:
            decoding.finish()

    transformers.GenerationMixin._sample = sample  # type: ignore[method-assign, assignment]
