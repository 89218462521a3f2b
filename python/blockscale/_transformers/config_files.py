"""A model's JSON files. They are saved as they came, with only the changes that were made to the model's config."""

import codecs
import copy
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from .folders import CONFIG_NAME

GENERATION_CONFIG_NAME = "generation_config.json"
MODELOPT_CONFIG_NAME = "hf_quant_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")
# These say nothing of the model's structure, or are written apart from the rest.
_UNCOMPARED_KEYS = (*QUANTIZATION_KEYS, *_DTYPE_KEYS, "_name_or_path", "transformers_version", "transformers_weights")

Document = dict[str, Any]


def read_text(path: Path) -> str | None:
    return path.read_text(encoding="utf-8-sig") if path.exists() else None


def load_with(reader: Any, path: Path, **options: Any) -> Any:
    """Calls `reader.from_pretrained` on the file's folder. transformers cannot read past a byte order mark."""
    data = path.read_bytes()
    if not data.startswith(codecs.BOM_UTF8):
        return reader.from_pretrained(path.parent, **options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        return reader.from_pretrained(folder, **options)


def parse(config_class: Any, document: Document) -> Any:
    def decode(item: Document) -> Any:  # This is how transformers writes an infinity.
        return float(item["__float__"]) if item.keys() == {"__float__"} else item

    return config_class.from_dict(json.loads(json.dumps(document), object_hook=decode))


def _sections(document: Document) -> list[Document]:
    """The config and those nested in it."""
    nested = [value for key, value in document.items() if key.endswith("_config") and isinstance(value, dict)]
    return [document, *(section for value in nested for section in _sections(value))]


def _without(document: Document, keys: tuple[str, ...]) -> Document:
    for section in _sections(document):
        for key in keys:
            section.pop(key, None)
    return document


def values_of(config: Any) -> Document:
    return _without(json.loads(config.to_json_string(use_diff=False)), _UNCOMPARED_KEYS)


def _with_changes(document: Document, before: Document, now: Document) -> Document:
    result = {key: value for key, value in document.items() if key in now or key not in before}
    for key, value in now.items():
        if key not in before or value != before[key]:
            versions = document.get(key), before.get(key), value
            is_section = key.endswith("_config") and all(isinstance(version, dict) for version in versions)
            result[key] = _with_changes(document[key], before[key], value) if is_section else value
    return result


@dataclasses.dataclass
class StoredConfig:
    document: Document  # config.json, as it came.
    is_text_only: bool  # Whether the model is only the language model of a multimodal checkpoint.
    values: Document  # What transformers made of the model's part of the document.
    generation_text: str | None
    generation_values: Document | None

    @classmethod
    def read(cls, folder: Path, config_class: Any, model: Any) -> "StoredConfig":
        """`config_class` reads the whole document, of which the model's config may be the text part."""
        document = json.loads((folder / CONFIG_NAME).read_bytes())
        config, is_text_only = parse(config_class, document), type(model.config) is not config_class
        values = values_of(config.get_text_config() if is_text_only else config)
        text = read_text(folder / GENERATION_CONFIG_NAME) if model.can_generate() else None
        generation = None if text is None else type(model.generation_config).from_dict(json.loads(text)).to_dict()
        return cls(document, is_text_only, values, text, generation)

    def updated(self, config: Any) -> Document:
        document, now = _without(copy.deepcopy(self.document), ("transformers_weights",)), values_of(config)
        if now == self.values:
            return document
        part = _with_changes(document.get("text_config", {}) if self.is_text_only else document, self.values, now)
        if values_of(parse(type(config), part)) != now:  # An older spelling of a changed key would win over it.
            kept = {key: value for key, value in part.items() if key in _UNCOMPARED_KEYS}
            part = _without(json.loads(config.to_json_string()), QUANTIZATION_KEYS) | kept
        return document | {"text_config": part} if self.is_text_only else part


def document_of(model: Any) -> Document:
    """For a model that came from no files."""
    document: Document = json.loads(model.config.to_json_string())
    return document | {"architectures": [type(model).__name__.removeprefix("FSDP")], "dtype": None}


def set_dtype(document: Document, dtype: torch.dtype) -> None:
    if not document.keys() & set(_DTYPE_KEYS):
        document["dtype"] = None
    for section in _sections(document):
        for key in section.keys() & set(_DTYPE_KEYS):
            if section is document or section[key] in ("bfloat16", "float16", "float32"):
                section[key] = str(dtype).removeprefix("torch.")


def set_quantization_config(document: Document, quantization_config: Any) -> None:
    _without(document, QUANTIZATION_KEYS)
    if quantization_config is not None:
        document["quantization_config"] = quantization_config
    for section in _sections(document):
        if section.get("expert_dtype") == "fp4":  # This key declares DeepSeek's dialect.
            del section["expert_dtype"]


def write_generation_config(folder: Path, model: Any, stored: StoredConfig | None) -> None:
    if not model.can_generate():
        return
    if stored and stored.generation_text is not None and stored.generation_values == model.generation_config.to_dict():
        (folder / GENERATION_CONFIG_NAME).write_text(stored.generation_text, encoding="utf-8")
    else:
        model.generation_config.save_pretrained(folder)
