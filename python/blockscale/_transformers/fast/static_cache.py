"""A cache at fixed addresses. It takes a DynamicCache's contents over while a graph decodes, and gives them back."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

_ATTENTION_TYPES = ("full_attention", "sliding_attention")
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
# It is finite in FP16 too, and leaves a softmax over nothing but masked keys well defined.
_MASKED = -3e4


def _window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _is_attention(layer: Any) -> bool:
    return type(layer) in _ATTENTION_LAYERS and layer.get_seq_length() > 0


def _states_of(layer: Any) -> list[Tensor]:
    """A recurrent layer's, which its code updates in place."""
    groups = [value.values() if isinstance(value, dict) else [value] for value in vars(layer).values()]
    return [state for group in groups for state in group if isinstance(state, Tensor)]


def length_of(cache: Any) -> int:
    """The cache's own answer may be a recurrent layer's, which counts on the device."""
    return int(next(filter(_is_attention, cache.layers)).get_seq_length())


def check_cache(cache: Any, config: Any) -> None:
    """Raises NotImplementedError, with the cause, unless a static cache can stand in for this one."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise NotImplementedError(f"its cache is a {type(cache).__name__}, or is offloaded")
    if [_window_of(layer) for layer in cache.layers] != list(map(_window_of, DynamicCache(config=config).layers)):
        raise NotImplementedError("its cache has other layers than its config")
    text = config.get_text_config()
    types = getattr(text, "layer_types", None) or [
        "chunked" if getattr(text, "attention_chunk_size", None) else _ATTENTION_TYPES[0]
    ] * len(cache.layers)
    for layer, name in zip(cache.layers, types, strict=False):
        is_known = type(layer) is LinearAttentionLayer or type(layer).__name__ == "DummyLayer"
        if not (is_known or (type(layer) in _ATTENTION_LAYERS and name in _ATTENTION_TYPES)) or getattr(
            layer, "record_past", False
        ):
            raise NotImplementedError(f"its cache has a {type(layer).__name__} for {name}")
    layers: list[Any] = cache.layers
    if len({layer.get_seq_length() for layer in layers if _is_attention(layer)}) != 1:
        raise NotImplementedError("it has no attention, or its layers differ in length")


@dataclasses.dataclass
class _Length:
    """How many tokens the cache has seen. A step that is being captured must see only the device's count."""

    on_device: Tensor
    on_host: int | None = None


class _Slots:
    """Token t lies in slot t % count. So a sliding window is a ring, in which every slot is within the window."""

    def __init__(self, count: int, like: Tensor) -> None:
        self.count = count
        self.current = like.new_zeros(1, dtype=torch.int64)
        # The attention kernel needs each row of its mask aligned.
        self.mask = like.new_empty(len(like), 1, 1, -(-count // 16) * 16)[..., :count]

    def of_last(self, tokens: int, length: int) -> Tensor:
        return torch.arange(length - tokens, length, device=self.mask.device) % self.count


class _Layer(DynamicLayer):
    def __init__(self, like: Any, slots: _Slots, length: _Length) -> None:
        super().__init__()
        self._slots, self._length, self.is_initialized, self.is_sliding = slots, length, True, like.is_sliding
        # A token's heads lie together, so that segments of the cache are views.
        self.both: list[Tensor] = [
            one.new_empty(len(one), slots.count, one.shape[1], one.shape[3]).transpose(1, 2)
            for one in (like.keys, like.values)
        ]
        self.keys, self.values = self.both

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        return (
            self.keys.index_copy_(2, self._slots.current, key_states),
            self.values.index_copy_(2, self._slots.current, value_states),
        )

    def get_seq_length(self) -> Any:
        return self._length.on_device if self._length.on_host is None else self._length.on_host

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        raise NotImplementedError("it makes attention masks of its own")


class StaticCache:
    def __init__(self, like: Any, capacity: int, config: Any) -> None:
        self.capacity = capacity
        first = next(filter(_is_attention, like.layers)).keys
        self._length = _Length(first.new_zeros((), dtype=torch.int64))
        windows = {_window_of(layer) for layer in like.layers if _is_attention(layer)}
        self._slots = {window: _Slots(min(window or capacity, capacity), first) for window in windows}
        self.for_model = copy.copy(like)
        self.for_model.layers = [
            _Layer(layer, self._slots[_window_of(layer)], self._length)
            if _is_attention(layer)
            else copy.deepcopy(layer)
            for layer in like.layers
        ]
        self.masks = self._masks_for(like.layers, getattr(config.get_text_config(), "layer_types", None))
        self._borrowed: list[Any] = []

    def _masks_for(self, layers: list[Any], types: list[str] | None) -> Any:
        """A model takes one mask as it is, or else a dict of them by the type of layer."""
        if len(self._slots) == 1 and all(type(layer) in _ATTENTION_LAYERS for layer in layers):
            return next(iter(self._slots.values())).mask
        if types is None:
            raise NotImplementedError("its layers differ, and its config does not name their types")
        masks: dict[str, Any] = dict.fromkeys([*types, "linear_attention"])
        for layer, name in zip(layers, types, strict=False):
            if _is_attention(layer):
                mask = self._slots[_window_of(layer)].mask
                if masks[name] is not None and masks[name] is not mask:
                    raise NotImplementedError("its sliding windows differ")
                masks[name] = mask
        return masks

    def tensors(self) -> list[Tensor]:
        return [one for own in self.for_model.layers for one in (own.both if type(own) is _Layer else _states_of(own))]

    @property
    def length(self) -> int:
        assert self._length.on_host is not None
        return self._length.on_host

    def load(self, cache: Any, attention_mask: Tensor | None) -> None:
        """Copies a cache's contents. The mask has a column for each of its tokens, and one more."""
        layers = {_window_of(layer): layer for layer in cache.layers if _is_attention(layer)}
        length, places = next(iter(layers.values())).get_seq_length(), {}
        self._length.on_device.fill_(length)
        for window, slots in self._slots.items():
            held = layers[window].keys.shape[2]
            places[window] = slots.of_last(held, length)
            seen = slots.mask.new_zeros(len(slots.mask), held)
            if attention_mask is not None:
                seen.masked_fill_(attention_mask[:, length - held : length] == 0, _MASKED)
            slots.mask.fill_(_MASKED).index_copy_(3, places[window], seen[:, None, None])
        torch._foreach_zero_(self.tensors())  # A NaN of an earlier call would pass through its mask.
        for own, layer in zip(self.for_model.layers, cache.layers, strict=True):
            if type(own) is _Layer:
                for state, given in zip(own.both, (layer.keys, layer.values), strict=True):
                    state.index_copy_(2, places[_window_of(layer)], given)
            else:
                for state, given in zip(_states_of(own), _states_of(layer), strict=True):
                    state.copy_(given)

    def take_over(self, cache: Any, attention_mask: Tensor | None) -> None:
        """Until `give_back` the cache has this one's layers, so that it tells the right length, and frees its own."""
        self.load(cache, attention_mask)
        self._length.on_host = length_of(cache)
        self._borrowed, cache.layers = cache.layers, self.for_model.layers
        for own, layer in zip(cache.layers, self._borrowed, strict=True):
            if type(own) is _Layer:
                layer.keys = layer.values = None

    def give_back(self, cache: Any, may_share: bool) -> None:
        """With `may_share` this one is not used again, so the cache gets views where it can."""
        length, cache.layers, self._borrowed, self._length.on_host = self.length, self._borrowed, [], None
        held = {window: min(length, window - 1) if window else length for window in self._slots}
        places = {window: slots.of_last(held[window], length) for window, slots in self._slots.items()}
        for own, layer in zip(self.for_model.layers, cache.layers, strict=True):
            if type(own) is not _Layer:
                for state, new in zip(_states_of(layer), _states_of(own), strict=True):
                    state.copy_(new)
                continue
            window = _window_of(layer)
            as_view = may_share and window is None
            layer.keys, layer.values = (
                one[:, :, :length] if as_view else one.index_select(2, places[window]) for one in own.both
            )
            if window is not None:
                layer.cumulative_length = length

    def begin_step(self) -> None:
        for slots in self._slots.values():
            torch.remainder(self._length.on_device[None], slots.count, out=slots.current)
            slots.mask.index_fill_(3, slots.current, 0)

    def end_step(self) -> None:
        self._length.on_device.add_(1)

    def count_replay(self) -> None:
        self._length.on_host = self.length + 1
