"""The parameters that vLLM fills from a checkpoint. They are emptied once their weights are packed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dialects import DIALECTS, stored_dtypes
from .._formats import FORMATS, Quantized, describe

# We quantize no activations, but vLLM needs somewhere to put these.
ACTIVATION_SCALES = ("input_scale", "input_global_scale")


class Scheme(NamedTuple):
    format: str
    dialect: str

    def names(self) -> list[str]:
        """Of a matrix's codes, its scales and any global scale."""
        return DIALECTS[self.dialect].keys([""], self.format, has_bias=False)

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


def take(layer: Any, name: str) -> Tensor:
    """The parameter's values on the CPU. It stays, empty, since vLLM looks for it."""
    parameter = getattr(layer, name)
    values: Tensor = parameter.data.cpu()
    parameter.data = parameter.data.new_empty(0)
    return values
