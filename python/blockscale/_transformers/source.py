"""What a model remembers of the checkpoint that it came from, so that a save gives all of it back."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers
from torch import Tensor

from .._formats import Part
from .._ops import dequantize
from .config_files import QUANTIZATION_KEYS, StoredConfig
from .folders import CONFIG_NAME
from .names import ONE_EXPERT, Names, parent_of
from .tensor_files import TORCH_TYPES, Kind, OpenFile, StoredTensor, read_headers, weight_files


class Original(NamedTuple):
    """Quantized weights that the model holds in another form. While they are unchanged, their tensors are copied."""

    parts: list[Part]
    tensors: dict[str, StoredTensor]
    dtype: torch.dtype = torch.float32  # What a decoded weight was decoded to.
    is_stack: bool = False

    def checked_parts(self) -> list[Part]:
        """The library maps the files, and reading past the end of a shortened one would kill the process."""
        for file in {tensor.data for tensor in self.tensors.values() if isinstance(tensor.data, OpenFile)}:
            file.check_unchanged()
        return self.parts

    def decode(self) -> Tensor:
        values = [dequantize(part.weight.to("cpu"), self.dtype) for part in self.checked_parts()]
        return torch.stack(values) if self.is_stack else values[0]


@dataclasses.dataclass
class Source:
    config: StoredConfig
    files: list[tuple[str, int, int]]  # The name, device and inode of each file of weights.
    metadata: dict[str, str]
    dtype: torch.dtype | None  # The model's dtype, unless the user chose another than the checkpoint's.
    quantization_config: Any = None
    prefixes: dict[str, str] = dataclasses.field(default_factory=dict)  # Of experts and packed layers, by path.
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)  # Of the packed layers' tensors, by name.
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # By key, for tensors that load as they are.
    converted: dict[str, str] = dataclasses.field(default_factory=dict)  # The other names, by their normal form.
    cast: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)  # Those whose type loading changed.
    unused: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)  # Such as a draft head or a tower.
    unused_schemes: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)  # Format and dialect.
    respelled: dict[str, Original] = dataclasses.field(default_factory=dict)  # By the packed module's path.
    decoded: dict[str, Original] = dataclasses.field(default_factory=dict)  # By the weight's name.

    @property
    def is_quantized(self) -> bool:
        return bool(self.kinds or self.respelled or self.decoded)

    def sort_tensors(
        self, listed: Iterable[str], stored: Mapping[str, StoredTensor], state: Mapping[str, Tensor], names: Names
    ) -> None:
        """Notes what became of each tensor that transformers was given."""
        for name in sorted(listed):
            key, converter = names.key_of(name)
            if key is None or (converter is None and key in self.names):
                self.unused[name] = stored[name].for_keeping()
                continue
            if converter is None:
                self.names[key] = name
            else:
                self.converted[names.normal_form(name)] = name
            if key.endswith(".down_proj"):
                match = ONE_EXPERT.fullmatch(name)
                prefix = match[1] if match else parent_of(name)
                if names.module_at(prefix) == parent_of(key):
                    self.prefixes[parent_of(key)] = prefix
            if self.dtype and name not in self.decoded and TORCH_TYPES.get(stored[name].kind.dtype) != state[key].dtype:
                self.cast[name] = stored[name].for_keeping()

    def own_files_in(self, folder: Path) -> list[str]:
        """These are superseded by a save there, whatever they are called."""
        return [file[0] for file in self.files if (folder / file[0]).exists() and identify(folder / file[0]) == file]


def identify(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_dev, status.st_ino


def _folder_of(model: Any) -> Path | None:
    if getattr(model, "_weight_conversions", None) is None or not model.name_or_path:  # It was not loaded from files.
        return None
    if Path(model.name_or_path).is_dir():
        return Path(model.name_or_path)
    revision = getattr(model.config, "_commit_hash", None)
    try:
        cached = huggingface_hub.try_to_load_from_cache(model.name_or_path, CONFIG_NAME, revision=revision)
    except ValueError:  # It is the path of a folder that is gone.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _class_that_reads(document: dict[str, Any], model: Any) -> Any:
    """The class of that config, if the model is the one that it describes, or that one's language model."""
    if any(document.get(key) for key in (*QUANTIZATION_KEYS, "transformers_weights")):
        return None
    if document.get("model_type") == model.config.model_type:
        architectures = document.get("architectures") or [type(model).__name__]
        return type(model.config) if type(model).__name__ in architectures else None
    if document.get("model_type") not in transformers.CONFIG_MAPPING or not model.can_generate():
        return None
    whole = transformers.CONFIG_MAPPING[document["model_type"]]
    return whole if whole.sub_configs.get("text_config") is type(model.config) else None


def _depth(values: dict[str, Any]) -> Any:
    return (values.get("text_config") or values).get("num_hidden_layers")


def find_source(model: Any, state: Mapping[str, Tensor], names: Names) -> Source | None:
    """For a model that transformers loaded, and so without the tensors that it had no place for.

    A model with another head or fewer layers is a new model, and has no source.
    """
    folder = _folder_of(model)
    if folder is None or not (folder / CONFIG_NAME).exists():
        return None
    document, files = json.loads((folder / CONFIG_NAME).read_bytes()), weight_files(folder)
    config_class = _class_that_reads(document, model)
    if config_class is None or not files or not all(map(os.path.exists, files)):
        return None
    config = StoredConfig.read(folder, config_class, model)
    if _depth(config.values) != _depth(model.config.to_dict()):
        return None
    stored, metadata = read_headers(files)
    declared = document.get("dtype") or document.get("torch_dtype")
    dtype = model.dtype if declared in (None, str(model.dtype).removeprefix("torch.")) else None
    source = Source(config, [identify(path) for path in files], metadata, dtype)
    source.sort_tensors(stored, stored, state, names)
    for name in list(source.unused):  # A module that was changed since loading has given these up.
        path, own = names.module_of(name)
        if path is not None and own in ("weight", "bias"):
            del source.unused[name]
    return source
