"""Takes a run's cells through compiling, searching and measuring, each job in a worker."""

import functools
import itertools
import math
import random
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bench import measure, search
from bench.cases import Cell
from bench.contenders import FP4_PEERS, OURS
from bench.contenders.base import Settings, Sources, Variant
from bench.results import Json, Results, SavedSettings
from bench.routing import experts_used
from bench.timing import MEASURE, SEARCH
from bench.worker import Worker, WorkerError, run_in_parallel

_START = time.monotonic()


def log(message: str) -> None:
    print(f"[{time.monotonic() - _START:5.1f} s] {message}", file=sys.stderr, flush=True)


@dataclass
class Runner:
    worker: Worker
    sources: Sources
    cells: Sequence[Cell]
    names: Sequence[str]
    saved: SavedSettings
    verbose: bool
    unavailable: dict[str, str] = field(default_factory=dict)  # contender: why
    _uncompilable: list[tuple[str, Cell, Settings]] = field(default_factory=list)

    def describe_contenders(self) -> tuple[dict[str, str], dict[str, str]]:
        """The version of each contender that loads, and what its time covers."""
        versions, covers = {}, {}
        for name in self.names:
            try:
                versions[name], covers[name] = self.worker.call(measure.describe_contender, name, self.sources)
            except WorkerError as error:
                self._report(name, error)
                self.unavailable[name] = str(error)
        return versions, covers

    def compile(self, searching: bool, workers: int, timeout_s: float) -> None:
        bases, changes = [], []
        for name, cell in self._tunable():
            for variant in self._variants(name, cell) if searching else [Variant(self.saved.get(name, cell))]:
                bases.append((name, cell, variant.base))
                changes += [(name, cell, settings) for settings in search.single_changes(variant)]
        # Neighbours share kernels. Spread out, they find each other's in the cache and do not compile them twice.
        order = random.Random(0)
        wanted = order.sample(bases, len(bases)) + order.sample(changes, len(changes))
        log(f"compiling for {len(wanted)} settings")
        jobs = [functools.partial(measure.compile_kernels, *job, self.sources) for job in wanted]
        for job, error in zip(wanted, run_in_parallel(jobs, workers, timeout_s), strict=True):
            if error is not None:
                self._uncompilable.append(job)
                self._report(" ".join(map(str, job)), error)
        log("compiled")

    def search(self) -> None:
        for name, cell in self._tunable():
            variants = [self._compilable(name, cell, variant) for variant in self._variants(name, cell)]
            best = search.fastest(variants, functools.partial(self._trial_us, name, cell))
            log(f"{name} {cell}: {'nothing works' if best is None else best}")
            if best is not None:
                self.saved.put(name, cell, best)

    def measure(self, results: Results, tflops: float, commit: str) -> list[Json]:
        rows: dict[Cell, Json] = {}
        for cells in self._by_model():
            rows |= {cell: self._empty_row(cell, tflops, commit) for cell in cells}
            for name, cell in itertools.product(self.names, cells):
                self._fill(rows[cell], name, cell)
                results.put(rows[cell])
        return list(rows.values())

    def _by_model(self) -> Iterator[list[Cell]]:
        """Loading weights takes longer than timing them, so each contender does a model's cells in one go."""
        return (list(cells) for _, cells in itertools.groupby(self.cells, lambda cell: cell.model))

    def _tunable(self) -> Iterator[tuple[str, Cell]]:
        names = [name for name in self.names if name in FP4_PEERS and name not in self.unavailable]
        return (job for cells in self._by_model() for job in itertools.product(names, cells))

    def _variants(self, name: str, cell: Cell) -> list[Variant]:
        try:
            return self.worker.call(measure.variants, name, cell, self.sources)
        except WorkerError as error:
            self._report(f"{name} {cell}", error)
            return []

    def _compilable(self, name: str, cell: Cell, variant: Variant) -> Variant:
        choices = {
            step: [value for value in values if (name, cell, variant.base | {step: value}) not in self._uncompilable]
            for step, values in variant.choices.items()
        }
        return Variant(variant.base, choices)

    def _trial_us(self, name: str, cell: Cell, settings: Settings) -> float:
        try:
            us = self.worker.call(measure.time_layer, name, cell, settings, self.sources, SEARCH).us
        except WorkerError as error:
            self._report(f"{name} {cell} {settings}", error)
            return math.inf
        if self.verbose:
            log(f"{name} {cell} {settings}: {us:.1f} us")
        return us

    def _empty_row(self, cell: Cell, tflops: float, commit: str) -> Json:
        experts = experts_used(cell)
        read_us = self.worker.call(measure.time_read, experts * cell.model.expert_bytes)
        math_us = cell.flops / tflops / 1e6
        log(f"floor {cell}: {read_us:.1f} us to read {experts} experts, {math_us:.1f} us of arithmetic")
        return {
            "suite": "moe",
            "case": cell.case,
            "size": cell.tokens,
            "activations": "bf16",
            "us": None,
            "floor_us": round(max(read_us, math_us), 2),
            "peers_us": {},
            "rel_error": None,
            "kernel": None,
            "commit": commit,
            "experts_used": experts,
            "read_us": round(read_us, 2),
            "math_us": round(math_us, 2),
            "peers_rel_error": {},
            "peers_settings": {},
            "not_measured": dict.fromkeys(self.names, "the run ended first") | self.unavailable,
        }

    def _fill(self, row: Json, name: str, cell: Cell) -> None:
        if name in self.unavailable:
            return
        saved = self.saved.get(name, cell)
        for settings in [saved, {}] if saved else [saved]:  # Saved settings may not suit another release of a peer.
            try:
                measured = self.worker.call(measure.time_layer, name, cell, settings, self.sources, MEASURE)
            except WorkerError as error:
                self._report(f"{name} {cell}", error)
                row["not_measured"][name] = str(error)
                continue
            log(f"{name} {cell}: {measured.us:.1f} us, error {measured.rel_error:.1e}")
            del row["not_measured"][name]
            us, rel_error = round(measured.us, 2), float(f"{measured.rel_error:.3g}")
            if name == OURS:
                row.update(us=us, rel_error=rel_error, kernel=measured.kernel)
            else:
                row["peers_us"][name], row["peers_rel_error"][name] = us, rel_error
                row["peers_settings"][name] = settings
            return

    def _report(self, what: str, error: WorkerError) -> None:
        log(f"{what} FAILED: {error}" + (f"\n{error.trace}" if self.verbose else ""))
