"""The implementations that are timed. Each is imported on first use, so that a missing one fails alone."""

import importlib
import math
import sys
from typing import cast

from blockscale import Swiglu

from bench.cases import Cell, Model
from bench.contenders.base import Contender, Settings, Sources

OURS = "blockscale"
OURS_INVARIANT = "blockscale_invariant"
OURS_PORTABLE = "blockscale_portable"
FP4_PEERS = ("triton_kernels", "humming")  # Every row of the MoE table has these two.
PACKED_PEERS = (*FP4_PEERS, "marlin")
PEERS = (*PACKED_PEERS, "grouped_mm_bf16")
NAMES = (OURS, *PEERS)
FP8_PEER = "humming_fp8"
TUNABLE = (*PACKED_PEERS, FP8_PEER)

_CLASSES = {
    OURS: "blockscale.Blockscale",
    OURS_INVARIANT: "blockscale.BlockscaleInvariant",
    f"{OURS}_fp8": "blockscale.BlockscaleFp8",
    f"{OURS_INVARIANT}_fp8": "blockscale.BlockscaleFp8Invariant",
    "triton_kernels": "triton_kernels.TritonKernels",
    "humming": "humming.Humming",
    FP8_PEER: "humming.HummingFp8",
    "marlin": "marlin.Marlin",
    "grouped_mm_bf16": "grouped_mm_bf16.GroupedMm",
}


def find(name: str, sources: Sources) -> type[Contender]:
    if sources.triton_kernels is not None and str(sources.triton_kernels) not in sys.path:
        sys.path.insert(0, str(sources.triton_kernels))
    module, kind = _CLASSES[name].split(".")
    return cast("type[Contender]", getattr(importlib.import_module(f"{__name__}.{module}"), kind))


def can_run(name: str, model: Model) -> bool:
    """Whether it has kernels for such a layer. One that has none is left out of the row, and has not failed."""
    if name == "triton_kernels":
        is_gpt_oss_form = math.isfinite(model.swiglu.limit) and model.swiglu.up_offset == 1
        return model.format != "mxfp8" and model.is_swiglu and (is_gpt_oss_form or model.swiglu == Swiglu())
    if name == FP8_PEER:
        return model.format == "mxfp4"
    return name != "grouped_mm_bf16" or model.is_swiglu


def untuned(name: str, cell: Cell) -> list[Settings]:
    """What is timed where no settings are saved. The fastest counts."""
    if name not in ("humming", FP8_PEER):
        return [{}]
    # Its heuristics choose the tiles, but not the kind of GEMM or dependent launch. With few rows to an expert, a
    # grouped GEMM is seldom worth the time that it takes to compile.
    tries_grouped = name == FP8_PEER or cell.slots >= 16 * cell.model.experts
    return [{"gemm_type": kind, "use_pdl": True} for kind in ("indexed", "grouped_contiguous")[: 1 + tries_grouped]]
