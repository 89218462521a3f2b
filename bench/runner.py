"""Takes a run's cells through compiling, searching and measuring, each job in a worker."""

import functools
import math
import random
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bench import measure, search
from bench.cases import Cell
from bench.contenders import OURS, OURS_INVARIANT, OURS_PORTABLE, TUNABLE, untuned
from bench.contenders.base import Settings, Sources, Variant
from bench.entries import Entry
from bench.results import Json, Results, SavedSettings
from bench.routing import experts_used
from bench.timing import MEASURE, SEARCH, Pace
from bench.worker import Worker, WorkerError, run_in_parallel

_START = time.monotonic()

Outcome = tuple[measure.Measurement, Settings] | str  # or why there is none


def log(message: str) -> None:
    print(f"[{time.monotonic() - _START:5.1f} s] {message}", file=sys.stderr, flush=True)


def empty_row(roles: Iterable[str], read_us: float, math_us: float) -> Json:
    return {
        "us": None,
        "floor_us": round(max(read_us, math_us), 2),
        "peers_us": {},
        "rel_error": None,
        "kernel": None,
        "read_us": round(read_us, 2),
        "math_us": round(math_us, 2),
        "peers_rel_error": {},
        "peers_settings": {},
        "not_measured": dict.fromkeys(roles, "the run ended first"),
    }


def record(row: Json, role: str, outcome: Outcome) -> None:
    if isinstance(outcome, str):
        row["not_measured"][role] = outcome
        return
    del row["not_measured"][role]
    measured, settings = outcome
    us, rel_error = round(measured.us, 2), float(f"{measured.rel_error:.3g}")
    ours = {"us": us, "rel_error": rel_error, "kernel": measured.kernel}
    if role == OURS:
        row.update(ours)
    elif role == OURS_INVARIANT:
        row["batch_invariant"] = ours
    elif role == OURS_PORTABLE:
        row["portable"] = ours
    else:
        row["peers_us"][role], row["peers_rel_error"][role], row["peers_settings"][role] = us, rel_error, settings


@dataclass
class Runner:
    worker: Worker
    sources: Sources
    entries: Sequence[Entry]
    names: Sequence[str]
    saved: SavedSettings
    verbose: bool
    pace: Pace = MEASURE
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
            for variant in self._variants(name, cell) if searching else map(Variant, self._attempts(name, cell)[0]):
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

    def measure(self, results: Results, tflops: Mapping[str, float], commit: str) -> list[Json]:
        """`tflops` holds the roofline's rate for each kind of activations."""
        rows: dict[Entry, Json] = {}
        for entries in self._by_model():
            rows |= {entry: self._empty_row(entry, tflops[entry.activations], commit) for entry in entries}
            for (name, cell), places in self._jobs(entries).items():
                outcome = self.unavailable.get(name) or self._time(name, cell)
                for entry, role in places:
                    record(rows[entry], role, outcome)
                    results.put(rows[entry])
        return list(rows.values())

    def _by_model(self) -> Iterator[list[Entry]]:
        for model in dict.fromkeys(entry.cell.model for entry in self.entries):
            yield [entry for entry in self.entries if entry.cell.model == model]

    def _jobs(self, entries: Sequence[Entry]) -> dict[tuple[str, Cell], list[tuple[Entry, str]]]:
        """Each timing of one model, and the rows that take it, each under a name.

        Loading weights takes longer than timing them, so each contender does all its cells in one go.
        """
        jobs: dict[str, dict[Cell, list[tuple[Entry, str]]]] = {}
        for entry in entries:
            for role, name in entry.contenders(self.names).items():
                jobs.setdefault(name, {}).setdefault(entry.cell, []).append((entry, role))
        return {(name, cell): places for name, cells in jobs.items() for cell, places in cells.items()}

    def _tunable(self) -> Iterator[tuple[str, Cell]]:
        jobs = (job for entries in self._by_model() for job in self._jobs(entries))
        return ((name, cell) for name, cell in jobs if name in TUNABLE and name not in self.unavailable)

    def _attempts(self, name: str, cell: Cell) -> list[list[Settings]]:
        """The settings to time, then those to time if all fail: saved ones may not suit another release of a peer."""
        saved = self.saved.get(name, cell)
        return [[saved], untuned(name, cell)] if saved else [untuned(name, cell)]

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

    def _empty_row(self, entry: Entry, tflops: float, commit: str) -> Json:
        cell, experts = entry.cell, experts_used(entry.cell)
        read_us = self.worker.call(measure.time_read, experts * cell.model.expert_bytes, self.pace)
        math_us = cell.flops / tflops / 1e6
        log(f"roofline {cell}: {read_us:.1f} us to read {experts} experts, {math_us:.1f} us of arithmetic")
        row = {"suite": "moe", "case": cell.case, "size": cell.tokens, "activations": entry.activations}
        return (
            row
            | empty_row(entry.contenders(self.names), read_us, math_us)
            | {"experts_used": experts, "commit": commit}
        )

    def _time(self, name: str, cell: Cell) -> Outcome:
        why = ""
        for attempt in self._attempts(name, cell):
            timed = []
            for settings in attempt:
                try:
                    measured = self.worker.call(measure.time_layer, name, cell, settings, self.sources, self.pace)
                except WorkerError as error:
                    self._report(f"{name} {cell}", error)
                    why = str(error)
                else:
                    kernel = f", {measured.kernel}" if measured.kernel else ""
                    log(f"{name} {cell}: {measured.us:.1f} us, error {measured.rel_error:.1e}{kernel}")
                    timed.append((measured, settings))
            if timed:
                return min(timed, key=lambda pair: pair[0].us)
        return why

    def _report(self, what: str, error: WorkerError) -> None:
        log(f"{what} FAILED: {error}" + (f"\n{error.trace}" if self.verbose else ""))
