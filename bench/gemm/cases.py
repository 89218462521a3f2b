"""The GEMMs that a run measures."""

from dataclasses import dataclass

from bench.cases import Format, stored_bytes

DENSE_PEER, GROUPED_PEER = "cublas_bf16", "grouped_mm_bf16"


@dataclass(frozen=True)
class Gemm:
    format: Format
    m: int  # of each group
    n: int
    k: int
    groups: int = 1  # One is a dense GEMM.
    activations: str = "bf16"

    @property
    def case(self) -> str:
        return f"{self.format}/{f'{self.groups}x' if self.groups > 1 else ''}{self.n}x{self.k}"

    @property
    def peer(self) -> str:
        return GROUPED_PEER if self.groups > 1 else DENSE_PEER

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
    def traffic_bytes(self) -> int:
        return self.weight_bytes + 2 * self.rows * (self.n + self.k)

    def __str__(self) -> str:
        return f"{self.case}@{self.m}{':fp8' if self.activations == 'fp8' else ''}"


_FORMATS: tuple[Format, ...] = ("mxfp4", "nvfp4", "mxfp8")
GEMMS = {
    str(gemm): gemm
    for gemm in (
        *(Gemm(format, m, 8192, 8192) for format in _FORMATS for m in (1, 16)),
        *(Gemm("nvfp4", m, 4096, k) for k in (4096, 14336) for m in (16, 64)),
        *(Gemm(format, size, size, size) for format in _FORMATS for size in (4096, 8192)),
        *(Gemm("mxfp4", size, size, size, activations="fp8") for size in (4096, 8192)),
        Gemm("nvfp4", 1024, 768, 5120, groups=10),
    )
}
