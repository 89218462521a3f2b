"""The layer shapes, and the cells that a run measures."""

from dataclasses import dataclass
from typing import Literal

Format = Literal["mxfp4", "nvfp4", "mxfp8"]
BLOCK: dict[Format, int] = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}
CODES_PER_BYTE: dict[Format, int] = {"mxfp4": 2, "nvfp4": 2, "mxfp8": 1}


def stored_bytes(weights: int, format: Format) -> int:
    """Codes and block scales."""
    return weights // CODES_PER_BYTE[format] + weights // BLOCK[format]


@dataclass(frozen=True)
class Swiglu:
    """g * sigmoid(alpha * g) * (u + up_offset), with g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: Format
    has_bias: bool = False
    swiglu: Swiglu = Swiglu()

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> int:
        """Biases are left out, so a floor errs on the low side."""
        return stored_bytes(self.expert_weights, self.format)


CLAMPED_SWIGLU = Swiglu(alpha=1.702, limit=7.0, up_offset=1.0)

MODELS = {
    model.name: model
    for model in (
        Model("gpt-oss-120b", 128, 4, 2880, 2880, "mxfp4", has_bias=True, swiglu=CLAMPED_SWIGLU),
        Model("gpt-oss-20b", 32, 4, 2880, 2880, "mxfp4", has_bias=True, swiglu=CLAMPED_SWIGLU),
        Model("qwen3-30b", 128, 8, 2048, 768, "nvfp4"),
        Model("dsv3-tp8", 256, 8, 7168, 256, "nvfp4"),
        Model("mixtral-8x7b", 8, 2, 4096, 14336, "nvfp4"),
        Model("qwen3-235b", 128, 8, 4096, 1536, "nvfp4"),
    )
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
