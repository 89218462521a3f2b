"""The implementations that are timed. Each is imported on first use, so that a missing one fails alone."""

import importlib
import sys
from typing import cast

from bench.contenders.base import Contender, Sources

OURS = "blockscale"
FP4_PEERS = ("triton_kernels", "humming")
PEERS = (*FP4_PEERS, "grouped_mm_bf16")
NAMES = (OURS, *PEERS)


def find(name: str, sources: Sources) -> type[Contender]:
    if sources.triton_kernels is not None and str(sources.triton_kernels) not in sys.path:
        sys.path.insert(0, str(sources.triton_kernels))
    return cast("type[Contender]", importlib.import_module(f"{__name__}.{name}").CONTENDER)
