"""What the GEMM benchmark asks of an implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bench.contenders.base import Settings
from bench.data import Linears
from bench.gemm.cases import Gemm

Packed = dict[str, Tensor]


@dataclass(frozen=True)
class Product:
    run: Callable[[Tensor, Packed], Tensor]  # Takes the input and a copy of `packed`.
    packed: Packed  # While it is the same object, its copies are kept.
    kernel: str | None = None
    slack: float = 1  # Multiplies the check's limits.


class Contender(ABC):
    """Holds one matrix, or one for each group, packed once for every M."""

    @abstractmethod
    def __init__(self, linears: Linears) -> None: ...

    @abstractmethod
    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        """Does whatever is not timed."""

    @staticmethod
    @abstractmethod
    def version() -> str: ...

    @staticmethod
    def choices(gemm: Gemm, searching: bool) -> list[Settings]:
        """The settings to try, of which the fastest is measured."""
        return [{}]

    @staticmethod  # noqa: B027 (a contender without a JIT has nothing to do)
    def compile(gemm: Gemm, settings: Settings) -> None:
        """Fills the JIT's cache on disk. It must launch nothing, since other GEMMs are being timed."""
