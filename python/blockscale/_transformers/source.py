"""What a model remembers of the checkpoint that it came from, so that a save gives all of it back."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import Part
from .._ops import dequantize
from .config_files import StoredConfig
from .names import ONE_EXPERT, Names, parent_of
from .tensor_files import TORCH_TYPES, Kind, OpenFile, StoredTensor

_HELD_TOTAL_BYTES = 64 << 20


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

    def hold_small_tensors(self) -> None:
        """Most models have few unused tensors, and can then be saved whatever becomes of their files."""
        room = _HELD_TOTAL_BYTES
        for name, tensor in sorted(self.unused.items(), key=lambda item: item[1].kind.bytes):
            room -= tensor.kind.bytes
            if room >= 0:
                self.unused[name] = tensor.held()

    def own_files_in(self, folder: Path) -> list[str]:
        """These are superseded by a save there, whatever they are called."""
        return [file[0] for file in self.files if (folder / file[0]).exists() and identify(folder / file[0]) == file]


def identify(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_dev, status.st_ino
