"""cuBLAS, or PyTorch's grouped GEMM, on the decoded weights."""

import torch

from bench.contenders.base import Settings
from bench.data import Linears
from bench.gemm.base import Contender, Product
from bench.gemm.cases import Gemm


class Bf16(Contender):
    def __init__(self, linears: Linears) -> None:
        self._packed = {"weight": torch.stack([linears.decode(at).bfloat16() for at in range(len(linears.codes))])}

    @staticmethod
    def version() -> str:
        return str(torch.__version__)

    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        if gemm.groups == 1:
            return Product(lambda rows, copy: rows @ copy["weight"][0].T, self._packed)
        ends = gemm.m * torch.arange(1, gemm.groups + 1, dtype=torch.int32, device=self._packed["weight"].device)
        return Product(lambda rows, copy: torch._grouped_mm(rows, copy["weight"].mT, offs=ends), self._packed)
