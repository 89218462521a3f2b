"""`num_parameters` for a model with quantized layers, whose weights are no `nn.Parameter`."""

import functools
from typing import Any

import torch
import transformers

from .._packed_module import PackedModule
from .fp8 import Fp8Linear


def _quantized_values(module: torch.nn.Module) -> int:
    if isinstance(module, PackedModule):
        return sum(rows * (cols + module._spec.has_bias) for rows, cols in module._spec.shapes())
    if isinstance(module, Fp8Linear):
        return int(module.out_features * (module.in_features + ("bias" in module._kinds)))
    return 0


def install() -> None:
    """The base class's method is wrapped, for the reasons that `save_pretrained` is."""
    plain = transformers.PreTrainedModel.num_parameters

    @functools.wraps(plain)
    def num_parameters(model: Any, only_trainable: bool = False, *arguments: Any, **options: Any) -> int:
        count = plain(model, only_trainable, *arguments, **options)
        return count if only_trainable else count + sum(map(_quantized_values, model.modules()))

    transformers.PreTrainedModel.num_parameters = num_parameters  # type: ignore[method-assign, assignment]
