"""How a module's weights are quantized. Training for quantization sees them by the same code."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dialects import recipe_for
from .._formats import Expert, Quantized
from .._ops import quantize
from .._scale_search import quantize_searching
from .experts import Experts


def largest_in(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, float("inf"))  # type: ignore[no-any-return]


class Rounding(NamedTuple):
    format: str
    dialect: str
    search_scales: bool = False

    def matrix(self, weight: Tensor, largest: Tensor) -> Quantized:
        """`largest` is the magnitude that the global scale is chosen for."""
        recipe = recipe_for(self.dialect, self.format, weight.dtype)
        scale = quantize(largest.to(weight.device).expand(32), self.format, recipe=recipe).global_scale
        if self.search_scales:
            return quantize_searching(weight, self.format, recipe, scale)
        return quantize(weight, self.format, recipe=recipe, global_scale=scale)

    def stacks(self, module: Any, layer: Experts) -> Iterator[dict[str, Quantized]]:
        """Each expert's matrix of each stack, as [out, in]. Gate and up share a global scale, in one stack or two."""
        stacks = {name: layer.oriented(getattr(module, name)) for name in layer.stacks}
        for id in range(layer.experts):
            own = {name: largest_in(stack[id]) for name, stack in stacks.items()}
            if "gate_proj" in own:
                own["gate_proj"] = own["up_proj"] = torch.maximum(own["gate_proj"], own["up_proj"])
            yield {name: self.matrix(stack[id], own[name]) for name, stack in stacks.items()}

    def experts(self, module: Any, layer: Experts) -> list[Expert]:
        def bias(id: int, name: str, rows: slice) -> Tensor | None:
            return getattr(module, f"{name}_bias")[id, rows] if layer.has_bias else None

        return [
            Expert.from_parts([(matrices[name].part(rows), bias(id, name, rows)) for name, rows in layer.places()])
            for id, matrices in enumerate(self.stacks(module, layer))
        ]
