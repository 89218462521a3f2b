"""Copies tensors out of and into a model's safetensors files, a piece at a time."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"model-\d+-of-\d+\.safetensors")
_PIECE_BYTES = 8 << 20
_HELD_BYTES = 4096  # A tensor this small, such as a scale, is held in memory and needs no open file.

TORCH_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


class Kind(NamedTuple):
    """What a file's header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int

    @property
    def alignment(self) -> int:
        return max(self.bytes // max(math.prod(self.shape), 1), 1)


class OpenFile:
    """It stays readable after its name is deleted or replaced, as by a save over its folder."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)

    def __deepcopy__(self, _: Any) -> "OpenFile":
        return self

    def check_unchanged(self) -> None:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise OSError(f"{self.path} was modified after the model was loaded, but some tensors are only there")

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        self.check_unchanged()
        if len(data) != size:
            raise ValueError(f"{self.path}: ends before byte {offset + size}")
        return data


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor of any type as a checkpoint holds it: a range of a file, or those bytes in memory."""

    kind: Kind
    data: OpenFile | Tensor
    offset: int = 0

    def pieces(self) -> Iterator[Any]:
        if isinstance(self.data, Tensor):
            yield from _pieces_of(self.data)
            return
        for start in range(0, self.kind.bytes, _PIECE_BYTES):
            yield self.data.read(self.offset + start, min(_PIECE_BYTES, self.kind.bytes - start))

    def _bytes(self) -> Tensor:
        held, start = torch.empty(self.kind.bytes, dtype=torch.uint8, device="cpu"), 0
        for piece in self.pieces():
            held.numpy().data[start : start + len(piece)] = piece
            start += len(piece)
        return held

    def load(self) -> Tensor:
        return self._bytes().view(TORCH_TYPES[self.kind.dtype]).view(self.kind.shape)

    def held(self) -> "StoredTensor":
        return StoredTensor(self.kind, self._bytes())

    def for_keeping(self) -> "StoredTensor":
        return self if self.kind.bytes > _HELD_BYTES else self.held()

    def __deepcopy__(self, _: Any) -> "StoredTensor":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle must not depend on the file."""
        return StoredTensor, (self.kind, self._bytes())


def _pieces_of(tensor: Tensor) -> Iterator[Any]:
    if tensor.numel():
        for piece in tensor.detach().contiguous().view(-1).as_strided([tensor.numel()], [1]).split(_PIECE_BYTES // 8):
            yield piece.view(torch.uint8).cpu().numpy().data


def kind_of(name: str, tensor: Tensor | StoredTensor) -> Kind:
    if isinstance(tensor, StoredTensor):
        return tensor.kind
    if tensor.dtype not in _TYPE_NAMES:
        raise NotImplementedError(f"{name} is {tensor.dtype}, which cannot be saved")
    return Kind(_TYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.nbytes)


def _indexed_names(folder: Path) -> set[str]:
    return set(json.loads((folder / INDEX_NAME).read_bytes())["weight_map"].values())


def weight_files(folder: Path) -> list[Path]:
    """The same files as the library reads."""
    if os.path.lexists(folder / SINGLE_NAME):
        return [folder / SINGLE_NAME]
    if os.path.lexists(folder / INDEX_NAME):
        return sorted({folder / name for name in _indexed_names(folder)})
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))


def earlier_weight_files(folder: Path) -> set[str]:
    """The files that an earlier save may have left, and that a loader could prefer to a new one's."""
    present = {path.name for path in folder.iterdir()}
    indexed: set[str] = set()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # It may be damaged.
        indexed = {name for name in _indexed_names(folder) if name.endswith(".safetensors")}
    return {name for name in present if name in (SINGLE_NAME, INDEX_NAME, *indexed) or _SHARD_NAME.fullmatch(name)}


def read_headers(paths: Iterable[Path]) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Every tensor of the files, and their metadata."""
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    for file in map(OpenFile, paths):
        length = int.from_bytes(file.read(0, 8), "little")
        header = json.loads(file.read(8, length))
        for key, value in (header.pop("__metadata__", None) or {}).items():
            if key == "tensor_names" and key in metadata:  # torchao lists there the weights that it describes.
                value = json.dumps(list(dict.fromkeys(json.loads(metadata[key]) + json.loads(value))))
            metadata[key] = value
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            kind = Kind(entry["dtype"], tuple(entry["shape"]), end - start)
            tensors[name] = StoredTensor(kind, file, 8 + length + start)
    return tensors, metadata


def _split(kinds: Mapping[str, Kind], max_bytes: int) -> list[dict[str, Kind]]:
    shards: list[dict[str, Kind]] = [{}]
    size = 0
    for name, kind in kinds.items():
        if shards[-1] and size + kind.bytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = kind
        size += kind.bytes
    return shards


def _write_shard(
    path: Path, kinds: Mapping[str, Kind], tensors: Iterator[tuple[str, Tensor | StoredTensor]], metadata: Any
) -> None:
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(kinds, key=lambda name: -kinds[name].alignment):  # Wide types go first, so that all are aligned.
        kind, start = kinds[name], end
        end += kind.bytes
        header[name] = {"dtype": kind.dtype, "shape": kind.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for wanted, (name, tensor) in zip(kinds.items(), itertools.islice(tensors, len(kinds)), strict=True):
            if (name, kind_of(name, tensor)) != wanted:
                raise RuntimeError(f"the model changed while it was saved, at {name}")
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.writelines(tensor.pieces() if isinstance(tensor, StoredTensor) else _pieces_of(tensor))


def write_shards(
    folder: Path,
    produce: Callable[[], Iterator[tuple[str, Tensor | StoredTensor]]],
    max_bytes: int,
    metadata: Mapping[str, str],
    needs_index: bool,
) -> None:
    """A header comes before its data, so `produce` is called twice, and no tensor is held for longer than its turn."""
    kinds: dict[str, Kind] = {}
    for name, tensor in produce():
        if name in kinds:
            raise ValueError(f"two of the model's tensors would be saved as {name}")
        kinds[name] = kind_of(name, tensor)
    shards, tensors, places = _split(kinds, max_bytes), produce(), {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_NAME
        _write_shard(folder / file_name, shard, tensors, {"format": "pt", **metadata})
        places.update(dict.fromkeys(shard, file_name))
    if len(shards) > 1 or needs_index:
        index = {"metadata": {"total_size": sum(kind.bytes for kind in kinds.values())}, "weight_map": places}
        (folder / INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def lazy_tensors(paths: list[Path]) -> dict[str, Any]:
    """As transformers takes them. Each is read when it is indexed."""
    files = [safe_open(path, "pt") for path in paths]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
