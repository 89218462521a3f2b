"""The entry points for whole models. They import transformers, which takes seconds, only when called."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from ._formats import Device
from ._packed_module import PackedModule

Model = TypeVar("Model", bound=torch.nn.Module)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: Device | None = None,
    dtype: torch.dtype | str = "auto",
    activations: str | None = None,
    parallel: str | None = None,
    group: Any = None,
    model_class: Any = None,
    quantize: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose block-scaled weights stay packed. transformers' options are honoured or refused.

    With a format to `quantize` to, the layers that are plain floats are packed as they are read. That takes
    `quantize_model`'s `dialect`, `ignore`, `experts_only` and `search_scales`.
    """
    from ._transformers import loading

    arguments = device, dtype, activations, parallel, group, model_class, quantize
    return loading.from_pretrained(name_or_folder, *arguments, **options)


def quantize_model(
    model: Model,
    format: str,
    *,
    dialect: str | None = None,
    ignore: Sequence[str] = (),
    experts_only: bool = False,
    search_scales: bool = False,
    activations: str | None = None,
    source: str | os.PathLike[str] | None = None,
) -> Model:
    """Packs a transformers model's experts and linear layers in place, but for those that match a glob in `ignore`.

    Layers that are packed already stay as they are, so a second call can give the rest another format.
    `source` is the folder that the model was loaded from, which is needed only if the model does not lead there.
    """
    from ._transformers import fast, quantizing

    request = quantizing.request_for(format, activations, dialect, ignore, experts_only, search_scales)
    has_chosen_attention = any(isinstance(module, PackedModule) for module in model.modules())
    quantizing.quantize_model(model, request, None if source is None else Path(source))
    fast.speed_up(model, keeps_attention=has_chosen_attention)
    return model


def prepare_qat(
    model: Model, format: str, *, dialect: str | None = None, ignore: Sequence[str] = (), experts_only: bool = False
) -> Model:
    """Makes a transformers model compute with the weights that `quantize_model` would give it, in place.

    Its parameters stay unrounded and trainable. `quantize_model` with the same arguments then exports it.
    """
    from ._transformers import quantizing

    quantizing.prepare_qat(model, quantizing.request_for(format, None, dialect, ignore, experts_only))
    return model
