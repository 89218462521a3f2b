"""The implementations that are timed. Each is imported on first use, so that a missing one fails alone."""

import importlib
import sys
from typing import cast

from bench.contenders.base import Contender, Settings, Sources

OURS = "blockscale"
OURS_INVARIANT = "blockscale_invariant"
FP4_PEERS = ("triton_kernels", "humming")
PEERS = (*FP4_PEERS, "grouped_mm_bf16")
NAMES = (OURS, *PEERS)
FP8_PEER = "humming_fp8"
TUNABLE = (*FP4_PEERS, FP8_PEER)

_CLASSES = {
    OURS: "blockscale.Blockscale",
    OURS_INVARIANT: "blockscale.BlockscaleInvariant",
    f"{OURS}_fp8": "blockscale.BlockscaleFp8",
    f"{OURS_INVARIANT}_fp8": "blockscale.BlockscaleFp8Invariant",
    "triton_kernels": "triton_kernels.TritonKernels",
    "humming": "humming.Humming",
    FP8_PEER: "humming.HummingFp8",
    "grouped_mm_bf16": "grouped_mm_bf16.GroupedMm",
}


def find(name: str, sources: Sources) -> type[Contender]:
    if sources.triton_kernels is not None and str(sources.triton_kernels) not in sys.path:
        sys.path.insert(0, str(sources.triton_kernels))
    module, kind = _CLASSES[name].split(".")
    return cast("type[Contender]", getattr(importlib.import_module(f"{__name__}.{module}"), kind))


def untuned(name: str) -> list[Settings]:
    """What is timed where no settings are saved. The fastest counts."""
    if name == FP8_PEER:  # Its heuristics choose the tiles, but not the kind of GEMM.
        return [{"gemm_type": gemm_type, "use_pdl": True} for gemm_type in ("indexed", "grouped_contiguous")]
    return [{}]
