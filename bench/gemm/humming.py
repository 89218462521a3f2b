"""Humming's dense GEMM."""

import json

import humming
import torch
from humming import ops
from humming.kernel.humming import HummingKernel

from bench.contenders.base import Settings
from bench.contenders.humming import alternatives, heuristic, layer_config, pack
from bench.data import Linears
from bench.gemm.base import Contender, Packed, Product
from bench.gemm.cases import Gemm

GEMM_TYPE = "dense"


def _configs(gemm: Gemm, settings: Settings) -> dict[str, str]:
    """Its heuristics for Hopper leave dependent launch off, but an engine can turn it on, so here it is on."""
    config = layer_config(gemm.format, gemm.n, gemm.k)
    tuning = settings.get("tuning") or heuristic(config, gemm.m, GEMM_TYPE)
    return {
        "layer_config": config.to_str(),
        "compute_config": json.dumps({"gemm_type": GEMM_TYPE}),
        "tuning_config": json.dumps(tuning | {"use_pdl": settings.get("use_pdl", True)}),
    }


class Humming(Contender):
    def __init__(self, linears: Linears) -> None:
        self._linears = linears
        self._packed: Packed = {}
        self._locks = linears.codes.new_zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32)

    @staticmethod
    def version() -> str:
        return str(humming.__version__)

    @staticmethod
    def choices(gemm: Gemm, searching: bool) -> list[Settings]:
        if not searching:
            return [{}]
        tunings = alternatives(layer_config(gemm.format, gemm.n, gemm.k), gemm.m, GEMM_TYPE)
        return [{}, {"use_pdl": False}, *({"tuning": tuning} for tuning in tunings)]

    @staticmethod
    def compile(gemm: Gemm, settings: Settings) -> None:
        HummingKernel.prepare_kernels(**_configs(gemm, settings))

    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        self._packed = self._packed or pack(layer_config(gemm.format, gemm.n, gemm.k), self._linears)
        configs = _configs(gemm, settings)
        return Product(
            lambda rows, copy: ops.humming_gemm(inputs=rows, locks=self._locks, **copy, **configs), self._packed
        )
