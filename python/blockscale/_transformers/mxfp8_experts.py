"""transformers' experts, with all their products in MXFP8."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._dispatch import Dispatch
from .._rows import activate, gate_and_up
from .._surgery import change_class
from ..nn._grouped import grouped_linear
from ..nn._layers import BLOCK, GRAD_FORMATS, Trained, is_whole_blocks, under_autocast
from .experts import JOINED_STACKS, Call, Experts, describe_experts, holds_experts, is_experts
from .gates import own_activation
from .probe import probe_experts


class Mxfp8Experts(Trained):
    """Goes before the experts' own class, whose parameters and activation it keeps."""

    _kind: Any  # That class.
    _layer: Experts

    def _multiply(self, rows: Tensor, name: str, sizes: Tensor) -> Tensor:
        weights = self._layer.oriented(getattr(self, name))
        bias = getattr(self, f"{name}_bias") if self._layer.has_bias else None
        return grouped_linear(rows, weights, bias, sizes, GRAD_FORMATS[self.fp8_format], self.fold)

    def _hidden(self, rows: Tensor, sizes: Tensor, slots: Tensor | None = None) -> Tensor:
        """`slots` clears the padding, to which a bias gives values that would share the real rows' scales."""
        layer = self._layer
        products: Sequence[Tensor] = [self._multiply(rows, name, sizes) for name in layer.stacks[:-1]]
        if layer.activation is not None:
            return activate(layer.activation, products, slots, layer.interleaves).to(rows.dtype)
        if layer.stacks == JOINED_STACKS:
            products = gate_and_up(products[0], layer.interleaves)
        hidden = own_activation(self, self._kind, products, layer.interleaves).to(rows.dtype)
        return hidden if slots is None else hidden.where(slots[:, None] >= 0, 0)

    def _routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        slots = Dispatch(top_k_index, self._layer.experts, BLOCK)
        hidden = self._hidden(slots.gather(under_autocast(hidden_states)), slots.sizes, slots.slots)
        rows = self._multiply(hidden, "down_proj", slots.sizes)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._kind._apply_post_expert_norm(self, rows, slots.experts_of_rows())
        return slots.combine(rows, top_k_weights).to(hidden_states.dtype).view(hidden_states.shape)

    def _on_all_rows(self, hidden_states: Tensor) -> Tensor:
        """Llama 4's block gives every expert the same number of rows."""
        groups = under_autocast(hidden_states).view(self._layer.experts, -1, self._layer.hidden)
        padded = pad(groups, (0, 0, 0, -groups.shape[1] % BLOCK))
        sizes = torch.full(padded.shape[:1], padded.shape[1], dtype=torch.int32, device=padded.device)
        rows = self._multiply(self._hidden(padded.flatten(0, 1), sizes), "down_proj", sizes)
        return rows.view(padded.shape)[:, : groups.shape[1]].flatten(0, 1)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if not self.quantizes:
            return self._kind.forward(self, *arguments, **named)
        return (self._routed if self._layer.call is Call.ROUTED else self._on_all_rows)(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return new_experts, (self._kind, self._layer), vars(self)


@functools.cache
def _class_for(kind: type, layer: Experts) -> type:
    """It has the old one's name, by which transformers tells experts."""
    return type(kind.__name__, (Mxfp8Experts, kind), {"_kind": kind, "_layer": layer, "__module__": kind.__module__})


# Pickled models name this function.
def new_experts(kind: type, layer: Experts) -> Any:
    return object.__new__(_class_for(kind, layer))


def classes_for(model: Any, modules: Mapping[str, Any]) -> dict[str, type]:
    """For those of the modules that are experts. They are most of a model, so any that must stay get a warning."""
    kinds: dict[str, type] = {}
    causes: list[str] = []
    for path, module in modules.items():
        if isinstance(module, Mxfp8Experts) or not holds_experts(module, path):
            continue
        try:
            layer = describe_experts(module, path)
            if not (is_whole_blocks(layer.hidden) and is_whole_blocks(layer.intermediate)):
                raise NotImplementedError(f"{path} has a width that is no multiple of {BLOCK}")
            if layer.call is not Call.ALL_EXPERTS:  # Those are a few shared experts.
                probe_experts(model, path, layer)
                kinds[path] = _class_for(module.__class__, layer)
        except NotImplementedError as cause:
            causes.append(str(cause))
    if causes:
        warnings.warn(f"{len(causes)} modules of experts do not train in MXFP8: {causes[0]}", stacklevel=3)
    return kinds


@contextlib.contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """Meanwhile the experts have their own classes."""
    kinds = {path: type(module) for path, module in model.named_modules() if isinstance(module, Mxfp8Experts)}
    for path, kind in kinds.items():
        change_class(model.get_submodule(path), kind._kind)
    try:
        yield
    finally:
        for path, kind in kinds.items():
            if is_experts(module := model.get_submodule(path)):
                change_class(module, kind)
