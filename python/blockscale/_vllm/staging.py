"""The parameters that vLLM fills from a checkpoint. Packed weights then take their place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _static_scales
from .._dialects import DIALECTS, stored_dtypes
from .._formats import FORMATS, Quantized, describe


class Options(NamedTuple):
    activations: str | None
    is_dummy: bool  # Whether vLLM makes the first weights up, and calls no loader.


class Scheme(NamedTuple):
    format: str
    dialect: str

    def names(self) -> list[str]:
        """Of a matrix's codes, its scales and any global scale."""
        return DIALECTS[self.dialect].keys([""], [self.format], has_bias=False)

    def zeros(self, *shape: int) -> list[Tensor]:
        """Codes and scales for values of that shape."""
        layout, (*rows, cols) = FORMATS[self.format], shape
        if cols % layout.block:
            raise ValueError(f"this rank's {cols} inputs are no multiple of {self.format}'s block of {layout.block}")
        widths = cols // layout.per_byte, cols // layout.block
        return [
            torch.zeros(*rows, width, dtype=dtype)
            for width, dtype in zip(widths, stored_dtypes(self.format), strict=True)
        ]

    def choose_dummy_values(self, name: str, parameter: Any) -> None:
        """vLLM would draw NVFP4's scales with either sign. No real one is negative, and no tuned kernel takes that."""
        if self.format == "nvfp4" and name in self.names()[1:]:
            is_global = name == self.names()[2]
            parameter.dummy_weight_value = 2.0 ** (is_global * (10 if DIALECTS[self.dialect].divides else -10))

    def as_staged(self, name: str, tensor: Tensor) -> Tensor:
        """Codes and scales in their parameter's type, so that `copy_` does not convert them."""
        if name not in self.names()[:2]:
            return tensor
        layout, index = FORMATS[self.format], self.names().index(name)
        own = (layout.code_dtype, layout.scale_dtype)[index]
        if tensor.dtype not in (own, torch.uint8):
            raise ValueError(f"{name} is {describe(tensor)}, but the config says {self.format}, which needs {own}")
        return tensor.view(stored_dtypes(self.format)[index])

    def weight(self, codes: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Quantized:
        divides = global_scale is not None and DIALECTS[self.dialect].divides
        return Quantized(self.format, codes, scales, global_scale, divides)


class InputScales:
    """A checkpoint's scales for activations, which only one mode uses. vLLM gets an empty parameter for each."""

    NAMES = tuple(_static_scales.DIVIDES)

    def __init__(self, options: Options, *keys: str) -> None:
        """`keys` are the module's options that take them."""
        self._options = options
        self._loaded: dict[str, list[tuple[str, Tensor]]] = {key: [] for key in keys}
        self._held: dict[str, float] = {}

    def note(self, key: str, name: str, tensor: Tensor) -> None:
        if self._options.activations == _static_scales.STATIC:
            self._loaded[key].append((name, tensor.to("cpu", copy=True)))

    def take(self, owner: str) -> dict[str, float]:
        """The module's options. They are fixed once it is made, since captured graphs hold them."""
        if self._options.activations != _static_scales.STATIC:
            return {}
        is_made_up = self._options.is_dummy and not self._held
        scales = {key: 1.0 if is_made_up else _static_scales.largest(own, owner) for key, own in self._loaded.items()}
        if self._held and scales != self._held:
            raise ValueError(
                f"{owner}: the new weights have other input scales, which a running engine cannot take; "
                "start it from their checkpoint, or use the activations 'nvfp4'"
            )
        self._loaded, self._held = {key: [] for key in scales}, scales
        return scales


def take(parameter: Tensor, packed: Tensor | None) -> Tensor:
    """Its values, apart from the packed weights that they are to replace."""
    is_within = packed is not None and parameter.untyped_storage().data_ptr() == packed.untyped_storage().data_ptr()
    return parameter.data.clone() if is_within else parameter.data


def retire(parameters: Sequence[Tensor], packed: Tensor) -> None:
    """Frees codes and scales, and leaves each as an empty view at its own place in the packed weights.

    vLLM reloads a parameter into its storage, and packed weights are never smaller than their sources.
    """
    offset = 0
    for parameter in parameters:
        count, parameter.data = parameter.nbytes, packed[offset:offset].view(parameter.dtype)
        offset += count


class Arrivals:
    """Which of a fused layer's parts have been loaded. vLLM checks that only for unquantized models."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._shards: dict[str, set[Any]] = {}

    def note(self, name: str, shard: Any) -> None:
        """`shard` is a part's letter or number, a tuple of numbers, or None for all parts."""
        self._shards.setdefault(name, set()).update(shard if isinstance(shard, tuple | list) else [shard])

    def check(self, owner: str, staged: Mapping[str, Tensor], began_as_zeros: bool) -> None:
        """Some of vLLM's model loaders write to the parameters directly, so values other than zeros count too."""
        shards, self._shards = self._shards, {}
        for name, values in staged.items():
            seen = shards.get(name, set())
            if None in seen or len(seen) >= len(self._sizes):
                continue
            parts = values.split(list(self._sizes) if values.dim() > 1 else 1)
            if not began_as_zeros or not all(part.view(torch.uint8).any() for part in parts if part.numel()):
                share = f" for {len(self._sizes) - len(seen)} of its {len(self._sizes)} parts" * bool(seen)
                raise ValueError(f"{owner}: the checkpoint has no {name}{share}")
