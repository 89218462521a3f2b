"""The GEMMs that a run measures."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.cases import BLOCK, Format, stored_bytes
from bench.contenders import OURS, OURS_PORTABLE

DENSE_PEER, GROUPED_PEER = "cublas_bf16", "grouped_mm_bf16"
PACKED_PEERS = ("humming", "marlin")
NAMES = (OURS, DENSE_PEER, *PACKED_PEERS, OURS_PORTABLE)

FORM = "FORMAT/[GROUPSx]NxK@M[:fp8]"
_SIZE = "([1-9][0-9]*)"


@dataclass(frozen=True)
class Gemm:
    format: Format
    m: int  # of each group
    n: int
    k: int
    groups: int = 1  # One is a dense GEMM.
    activations: str = "bf16"

    def __post_init__(self) -> None:
        if self.k % BLOCK[self.format]:
            raise ValueError(f"'{self}': K must be a multiple of {BLOCK[self.format]}")

    @property
    def case(self) -> str:
        return f"{self.format}/{f'{self.groups}x' if self.groups > 1 else ''}{self.n}x{self.k}"

    @property
    def rows(self) -> int:
        return self.groups * self.m

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def weight_bytes(self) -> int:
        return stored_bytes(self.groups * self.n * self.k, self.format)

    @property
    def output_bytes(self) -> int:
        return 2 * self.rows * self.n

    @property
    def traffic_bytes(self) -> int:
        return self.weight_bytes + self.output_bytes + 2 * self.rows * self.k

    def contenders(self, names: Sequence[str]) -> list[str]:
        """Those of them that have such a GEMM. For groups, PyTorch's grouped GEMM takes the place of cuBLAS."""
        if self.groups > 1:
            return [OURS if name == OURS else GROUPED_PEER for name in names if name in (OURS, DENSE_PEER)]
        return [name for name in names if name != OURS_PORTABLE or self.activations == "bf16"]

    def __str__(self) -> str:
        return f"{self.case}@{self.m}{':fp8' if self.activations == 'fp8' else ''}"


FORMATS: tuple[Format, ...] = ("mxfp4", "nvfp4", "mxfp8")
GEMMS = {
    str(gemm): gemm
    for gemm in (
        *(Gemm(format, m, 8192, 8192) for format in FORMATS for m in (1, 16)),
        *(Gemm("nvfp4", m, 4096, k) for k in (4096, 14336) for m in (16, 64)),
        *(Gemm(format, size, size, size) for format in FORMATS for size in (4096, 8192)),
        *(Gemm(format, size, size, size, activations="fp8") for format in FORMATS[:2] for size in (4096, 8192)),
        Gemm("nvfp4", 1024, 768, 5120, groups=10),
    )
}


def parse(text: str) -> Gemm:
    """Reads FORM."""
    for format in FORMATS:
        if match := re.fullmatch(f"{format}/(?:{_SIZE}x)?{_SIZE}x{_SIZE}@{_SIZE}(:fp8)?", text):
            groups, n, k, m = (int(size or 1) for size in match.groups()[:4])
            return Gemm(format, m, n, k, groups, "fp8" if match[5] else "bf16")
    raise ValueError(f"'{text}' is not {FORM}, with one of {', '.join(FORMATS)}")


def _layers(model: str, hidden: int, intermediate: int, heads: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each one's name, N and K: whole, and as one of eight ranks holds it. All three models have eight KV heads."""
    queries, keys = 128 * heads, 128 * 8
    for split, ranks in (("whole", 1), ("tp8", 8)):
        yield f"{model}/{split}/qkv", ((queries + 2 * keys) // ranks, hidden)
        yield f"{model}/{split}/o", (hidden, queries // ranks)
        yield f"{model}/{split}/gate_up", (2 * intermediate // ranks, hidden)
        yield f"{model}/{split}/down", (hidden, intermediate // ranks)


SWEEP_SHAPES = {
    name: shape
    for model in (("llama-3-8b", 4096, 14336, 32), ("qwen3-32b", 5120, 25600, 64), ("llama-3-70b", 8192, 28672, 64))
    for name, shape in _layers(*model)
}
SWEEP_ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
SWEEP = {Gemm("nvfp4", m, *shape): name for name, shape in SWEEP_SHAPES.items() for m in SWEEP_ROWS}


def parse_shapes(text: str) -> list[tuple[int, int]]:
    """NxK, or those of the sweep's shapes whose names have all the parts of the text, such as `qwen3-32b/down`."""
    if match := re.fullmatch(f"{_SIZE}x{_SIZE}", text):
        return [(int(match[1]), int(match[2]))]
    shapes = [shape for name, shape in SWEEP_SHAPES.items() if set(text.split("/")) <= set(name.split("/"))]
    if not shapes:
        raise ValueError(f"'{text}' is neither NxK nor parts of a name among {', '.join(SWEEP_SHAPES)}")
    return shapes
