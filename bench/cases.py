"""The layer shapes, and the cells that a run measures."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, get_args

import blockscale
import torch
from blockscale import Situ, Swiglu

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
    activation_function: str = "silu"
    gated: bool = True
    clamp_after: bool = False
    weights_on_input: bool = False
    situ: Situ | None = None

    @property
    def is_swiglu(self) -> bool:
        """Whether `swiglu` says all that an expert does between its two products."""
        return self.activation_function == "silu" and not self.clamp_after and not self.weights_on_input

    @property
    def gate_up_rows(self) -> int:
        return (1 + self.gated) * self.intermediate

    @property
    def expert_weights(self) -> int:
        return self.hidden * (self.gate_up_rows + self.intermediate)

    @property
    def expert_bytes(self) -> int:
        """Biases are left out, so a floor errs on the low side."""
        return stored_bytes(self.expert_weights, self.format)


@functools.cache
def presets() -> dict[str, Model]:
    """The command's presets, by name."""
    shape = "name", "experts", "top_k", "hidden", "intermediate", "format", "has_bias"
    activation = "activation_function", "gated", "clamp_after", "weights_on_input"
    return {
        row["name"]: Model(
            **{key: row[key] for key in (*shape, *activation)},
            swiglu=Swiglu(row["swiglu_alpha"], row["swiglu_limit"] or math.inf, row["swiglu_up_offset"]),
            situ=Situ(row["situ_beta"], row["situ_linear_beta"]) if row["activation_function"] == "situ" else None,
        )
        for row in command.report("models")["models"]
    }


def models() -> dict[str, Model]:
    """The presets with SwiGLU experts, which every benchmark can compute."""
    return {name: model for name, model in presets().items() if model.is_swiglu}


TABLE_MODELS = ("gpt-oss-120b", "gpt-oss-20b", "qwen3-30b", "dsv3-tp8")
TABLE_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
# The models that people serve in these formats. The sweep takes each through the table's token counts.
SWEEP_MODELS = (
    *("qwen3.6-35b", "gemma-4-26b", "nemotron-3-nano", "llama-4-scout", "qwen3.5-122b", "nemotron-3-super"),
    *("mistral-small-4", "minimax-m2.5", "step-3.7-flash", "deepseek-v4-flash", "qwen3.5-397b", "glm-5.3-flash"),
    *("glm-5", "nemotron-3-ultra", "deepseek-v3", "minimax-m3", "llama-4-maverick", "kimi-k2.5", "deepseek-v4-pro"),
    "kimi-k3",
)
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
