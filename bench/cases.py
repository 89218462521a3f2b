"""The layer shapes, and the cells that a run measures."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, get_args

import blockscale
import torch
from blockscale import Swiglu

from bench import command

Format = Literal["mxfp4", "nvfp4", "mxfp8"]

# The shapes of a quantized row tell each format's sizes.
_ROWS = {format: blockscale.quantize(torch.ones(1, 128), format) for format in get_args(Format)}
BLOCK: dict[Format, int] = {format: row.shape[1] // row.scales.shape[1] for format, row in _ROWS.items()}
CODES_PER_BYTE: dict[Format, int] = {format: row.shape[1] // row.codes.shape[1] for format, row in _ROWS.items()}


def stored_bytes(weights: int, format: Format) -> int:
    """Codes and block scales."""
    return weights // CODES_PER_BYTE[format] + weights // BLOCK[format]


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: Format
    has_bias: bool = False
    swiglu: Swiglu = Swiglu()  # noqa: RUF009 (It is immutable.)

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> int:
        """Biases are left out, so a floor errs on the low side."""
        return stored_bytes(self.expert_weights, self.format)


@functools.cache
def models() -> dict[str, Model]:
    """The command's presets, by name, but for those whose experts the peers cannot compute."""
    return {
        row["name"]: Model(
            **{key: row[key] for key in ("name", "experts", "top_k", "hidden", "intermediate", "format", "has_bias")},
            swiglu=Swiglu(row["swiglu_alpha"], row["swiglu_limit"] or math.inf, row["swiglu_up_offset"]),
        )
        for row in command.report("models")["models"]
        if row["activation_function"] == "silu" and not row["clamp_after"] and not row["weights_on_input"]
    }


TABLE_MODELS = ("gpt-oss-120b", "gpt-oss-20b", "qwen3-30b", "dsv3-tp8")
TABLE_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
ROUTINGS = ("uniform", "zipf", "hot")


@dataclass(frozen=True)
class Cell:
    model: Model
    tokens: int
    routing: str = "uniform"

    @property
    def case(self) -> str:
        return self.model.name if self.routing == "uniform" else f"{self.model.name}/{self.routing}"

    @property
    def slots(self) -> int:
        """The rows that the GEMMs see: one for each expert of each token."""
        return self.tokens * self.model.top_k

    @property
    def flops(self) -> int:
        return 2 * self.slots * self.model.expert_weights

    def __str__(self) -> str:
        return f"{self.case}@{self.tokens}"
