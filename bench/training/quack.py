"""quack-kernels' RMSNorm backward, with the fastest of its own settings and their neighbours. For workers to run."""

import dataclasses
import functools
import importlib
import itertools
from typing import Any

import torch
from torch import Tensor

from bench.measure import release_memory, start_cuda
from bench.results import Json
from bench.timing import MEASURE, SEARCH, Pace, time_burst
from bench.training import norms

# Changes to its heuristic's choice. Its own tuner would compile 400 kernels for each width.
CHANGES: list[Json] = [
    {},
    *(
        {"use_tma": use_tma, "smem_stages": stages} | shape
        for shape in (
            {},
            {"reload_wdy": "smem", "reload_x": "smem"},
            {"cluster_n": 2},
            {"cluster_n": 2, "num_threads": 128, "threads_per_row": 128},
        )
        for use_tma, stages in itertools.product((False, True), (2, 3))
        if shape or use_tma or stages == 3
    ),
]
BLOCKS_PER_SM = (1, 2, 4)


def version() -> str:
    return str(importlib.import_module("quack").__version__)


@functools.cache
def _kernel(cols: int, change: int) -> tuple[Any, Any]:
    """The compiled kernel and its settings. Its `rmsnorm_bwd` calls the same, but takes no settings."""
    quack, cutlass = importlib.import_module("quack.rmsnorm"), importlib.import_module("cutlass")
    config = dataclasses.replace(quack.RmsNormBwdConfig.from_analytical_heuristic(cols, 16, 16), **CHANGES[change])
    types = dict.fromkeys(("dtype", "dout_dtype", "dx_dtype", "weight_dtype"), cutlass.BFloat16)
    unused = {"has_db_partial": False, "dres_dtype": None, "dres_out_dtype": None}
    return quack._compile_rmsnorm_bwd(cols, **types, **unused, has_dw_partial=True, config=config), config


def compile_kernel(cols: int, change: int) -> None:
    """Into its cache on disk."""
    _kernel(cols, change)


@functools.lru_cache(maxsize=1)
def _sets(rows: int, cols: int) -> list[tuple[norms.Inputs, Tensor]]:
    """Inputs, and room for dx: a search would else allocate it anew for every graph."""
    torch.manual_seed(0)
    sets = [norms.seeded_inputs(rows, cols, "cuda") for _ in range(norms.SETS)]
    return [(inputs, torch.empty_like(inputs.x)) for inputs in sets]


def _time(rows: int, cols: int, change: int, blocks_per_sm: int, pace: Pace) -> tuple[float, list[Any]]:
    (kernel, config), sets = _kernel(cols, change), _sets(rows, cols)
    clusters = blocks_per_sm * torch.cuda.get_device_properties().multi_processor_count // config.cluster_n

    def call(index: int) -> list[Tensor]:
        (x, gamma, grad, rsigma), grad_input = sets[index]
        partial_sums = x.new_empty(clusters, cols, dtype=torch.float32)
        kernel(x, gamma, grad, None, rsigma, None, grad_input, partial_sums, None, None, clusters)
        return [grad_input, partial_sums.sum(0)]  # It would also round dgamma to BF16, which the others do not.

    return time_burst(call, len(sets), pace)


def trial_us(rows: int, cols: int, change: int, blocks_per_sm: int) -> float:
    start_cuda()
    return _time(rows, cols, change, blocks_per_sm, SEARCH)[0]


def measure(rows: int, cols: int, change: int, blocks_per_sm: int) -> tuple[float, float, Json]:
    """Microseconds, the largest error and the settings."""
    start_cuda()
    release_memory()
    us, outputs = _time(rows, cols, change, blocks_per_sm, MEASURE)
    case = norms.CASES["backward"]
    error = max(case.error(inputs, written) for (inputs, _), written in zip(_sets(rows, cols), outputs, strict=True))
    settings = dataclasses.asdict(_kernel(cols, change)[1]) | {"blocks_per_sm": blocks_per_sm}
    return round(us, 2), norms.checked(error, case.max_error, "quack's backward"), settings
