"""Takes quack-kernels through compiling, searching and measuring in workers, so that its failures stay its own."""

import functools
import itertools
import os
from collections.abc import Iterable

from bench.results import Json
from bench.runner import log
from bench.training import quack
from bench.worker import Worker, WorkerError, run_in_parallel

NAME = "quack"
TIMEOUT_S = 60
FINALISTS = 3


def compile_kernels(widths: Iterable[int]) -> dict[int, list[int]]:
    """For each width, the changes that compile. If none does, its own settings, so that measuring says why."""
    wanted = list(itertools.product(dict.fromkeys(widths), range(len(quack.CHANGES))))
    jobs = [functools.partial(quack.compile_kernel, *job) for job in wanted]
    usable: dict[int, list[int]] = {cols: [] for cols, _ in wanted}
    for (cols, change), error in zip(wanted, run_in_parallel(jobs, os.cpu_count() or 1, TIMEOUT_S), strict=True):
        if error is None:
            usable[cols].append(change)
        else:
            log(f"quack {cols} {quack.CHANGES[change]} FAILED: {error}")
    return {cols: changes or [0] for cols, changes in usable.items()}


def add_to_row(row: Json, worker: Worker, rows: int, cols: int, changes: list[int]) -> None:
    """The fastest few of a search are timed as the other contenders are, and the best that is right counts."""
    trials, why = [], ""
    for change in changes:
        try:
            for blocks_per_sm in quack.BLOCKS_PER_SM:
                trials.append((worker.call(quack.trial_us, rows, cols, change, blocks_per_sm), change, blocks_per_sm))
        except WorkerError as error:
            why = str(error)
            log(f"quack {rows}x{cols} {quack.CHANGES[change]} FAILED: {error}")
            if not trials:  # Its own settings come first. If they fail, their neighbours would too.
                break
    measured: list[tuple[float, float, Json]] = []
    for _, change, blocks_per_sm in sorted(trials):
        try:
            measured.append(worker.call(quack.measure, rows, cols, change, blocks_per_sm))
        except WorkerError as error:
            why = str(error)
            log(f"quack {rows}x{cols} {quack.CHANGES[change]} FAILED: {error}")
        if len(measured) == FINALISTS:
            break
    if not measured:
        row["not_measured"][NAME] = why
        return
    row["peers_us"][NAME], row["peers_rel_error"][NAME], settings = min(measured, key=lambda result: result[0])
    row["peers_settings"] = {NAME: settings | {"version": worker.call(quack.version)}}
