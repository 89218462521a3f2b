"""Marlin's dense GEMM, called as vLLM 0.36 calls it."""

import functools

from torch import Tensor
from torch.nn.functional import pad

from bench.cases import CODES_PER_BYTE
from bench.contenders import marlin
from bench.contenders.base import Settings
from bench.data import Linears
from bench.gemm.base import Contender, Packed, Product
from bench.gemm.cases import Gemm

TILES = ((64, 128), (128, 64))  # N and K must be multiples of one of these.


class Marlin(Contender):
    def __init__(self, linears: Linears) -> None:
        n, k = linears.codes.shape[1], linears.codes.shape[2] * CODES_PER_BYTE[linears.format]
        shapes = [(marlin.round_up(n, tile_n), marlin.round_up(k, tile_k)) for tile_n, tile_k in TILES]
        self._n, self._k = min(shapes, key=lambda shape: shape[0] * shape[1])
        packed = marlin.pack(linears, self._k, functools.partial(marlin.padded_rows, rows=self._n))
        self._packed = packed | {name: packed[name][0] for name in ("codes", "scales")}
        self._locks = marlin.new_locks(linears.codes.device)

    @staticmethod
    def version() -> str:
        return marlin.version()

    @staticmethod
    def choices(gemm: Gemm, searching: bool) -> list[Settings]:
        """vLLM has a switch for atomic adds, which it heeds on narrow, deep layers."""
        return [{}, {"use_atomic_add": True}] if searching or gemm.n < 2048 <= gemm.k else [{}]

    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        def run(rows: Tensor, copy: Packed) -> Tensor:
            output: Tensor = marlin.ops()._C.marlin_gemm(
                rows if self._k == gemm.k else pad(rows, (0, self._k - gemm.k)),
                *(None, copy["codes"], None, copy["scales"], copy.get("global_scales"), None, self._locks),
                *(marlin.TYPE_IDS[gemm.format], gemm.m, self._n, self._k),
                use_atomic_add=settings.get("use_atomic_add", False),
                use_fp32_reduce=True,
                is_zp_float=False,
            )
            return output[:, : gemm.n]

        return Product(run, self._packed)
