"""What the benchmark asks of an implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from bench.cases import Cell, Model
from bench.data import Batch, Weights

Settings = dict[str, Any]  # As JSON holds it. What is left out, the contender's own heuristics choose.


@dataclass(frozen=True)
class Sources:
    """Where the contenders that are not installed packages lie."""

    triton_kernels: Path | None = None
    triton_kernels_revision: str = "unknown"


@dataclass(frozen=True)
class Variant:
    """A way to run the layer, and the values to try for each of its steps. A step's time depends on no other's."""

    base: Settings
    choices: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """One batch, ready to run."""

    run: Callable[[int], Sequence[Tensor]]  # Timed. Takes the copy of the weights, and returns what it wrote.
    finish: Callable[[Sequence[Tensor]], Tensor]  # Not timed. Makes the layer's output of that.
    kernel: str | None = None


class Contender(ABC):
    """Holds timing.COPIES copies of one layer's weights."""

    covers: ClassVar[str]  # Exactly what is timed; it goes into the results.

    @abstractmethod
    def __init__(self, weights: Weights, sources: Sources) -> None: ...

    @abstractmethod
    def prepare(self, batch: Batch, settings: Settings) -> Call:
        """Does whatever is not timed."""

    @staticmethod
    @abstractmethod
    def version(sources: Sources) -> str: ...

    @staticmethod
    def slack(model: Model) -> float:
        """Multiplies the check's limits."""
        return 1

    @staticmethod
    def model_as_run(model: Model) -> Model:
        return model

    @classmethod
    def variants(cls, cell: Cell) -> list[Variant]:
        """What a search tries."""
        return []

    @classmethod  # noqa: B027 (a contender without a JIT has nothing to do)
    def compile(cls, cell: Cell, settings: Settings, sources: Sources) -> None:
        """Fills the JIT's cache on disk, without weights, so that many processes can do it at once."""
