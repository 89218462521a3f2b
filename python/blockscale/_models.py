"""The entry points for whole models. They import transformers, which takes seconds, only when called."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from ._formats import Device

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
    **options: Any,
) -> Any:
    """A transformers model whose block-scaled weights stay packed. transformers' options are honoured or refused."""
    from ._transformers import loading

    return loading.from_pretrained(name_or_folder, device, dtype, activations, parallel, group, model_class, **options)


def quantize_model(
    model: Model,
    format: str,
    *,
    dialect: str | None = None,
    ignore: Sequence[str] = (),
    activations: str | None = None,
    source: str | os.PathLike[str] | None = None,
) -> Model:
    """Packs a transformers model's experts and linear layers in place, but for those that match a glob in `ignore`.

    `source` is the folder that the model was loaded from, which is needed only if the model does not lead there.
    """
    from ._transformers import quantizing

    quantizing.quantize_model(model, format, dialect, ignore, activations, None if source is None else Path(source))
    return model
