"""Takes a run's GEMMs through compiling, choosing settings and measuring, each job in a worker."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from bench.contenders import OURS, OURS_PORTABLE
from bench.contenders.base import Settings
from bench.gemm import measure
from bench.gemm.cases import PACKED_PEERS, Gemm
from bench.results import Json, SavedSettings
from bench.runner import empty_row, log, record
from bench.timing import TRIAL, Pace
from bench.worker import Pool, Worker, WorkerError

JIT_PEERS = ("humming",)


@dataclass
class Runner:
    worker: Worker
    names: Sequence[str]
    pace: Pace
    saved: SavedSettings
    searching: bool = False
    verbose: bool = False
    _unavailable: dict[str, str] = field(default_factory=dict)  # contender: why
    _compiling: dict[Gemm, list[Future[WorkerError | None]]] = field(default_factory=dict)

    def versions(self) -> dict[str, str]:
        """Of each contender that loads."""
        versions = {}
        for name in self.names:
            try:
                versions[name] = self.worker.call(measure.version, name)
            except WorkerError as error:
                self._report(name, error)
                self._unavailable[name] = str(error)
        return versions

    def start_compiling(self, gemms: Sequence[Gemm], pool: Pool) -> None:
        """It goes on while the first rows are measured. What fails here fails again, and is reported, in its row."""
        for gemm in gemms:
            for name in set(gemm.contenders(self.names)).intersection(JIT_PEERS).difference(self._unavailable):
                try:
                    choices = self._choices(name, gemm)
                except WorkerError:
                    continue
                jobs = [functools.partial(measure.compile_kernel, name, gemm, settings) for settings in choices]
                self._compiling.setdefault(gemm, []).extend(map(pool.submit, jobs))

    def row(self, gemm: Gemm, tflops: float) -> Json:
        names, math_us = gemm.contenders(self.names), gemm.flops / tflops / 1e6
        read_us, read_after_us = self.worker.call(measure.time_read, gemm.weight_bytes, self.pace)
        row = {"suite": "gemm", "case": gemm.case, "size": gemm.m, "activations": gemm.activations}
        row |= empty_row(names, read_us, math_us)
        row["after_kernel"] = {"us": None, "floor_us": round(max(read_after_us, math_us), 2), "peers_us": {}}
        for name in names:
            if name in self._unavailable:
                record(row, name, self._unavailable[name])
                continue
            try:
                self._measure(row, name, gemm)
            except WorkerError as error:
                self._report(f"{name} {gemm}", error)
                record(row, name, str(error))
        return row

    def _measure(self, row: Json, name: str, gemm: Gemm) -> None:
        for job in self._compiling.get(gemm, []) if name in JIT_PEERS else []:
            job.result()
        settings = self._best(name, gemm)
        measured, after = (
            self.worker.call(measure.time_gemm, name, gemm, settings, self.pace, after_kernel)
            for after_kernel in (False, True)
        )
        record(row, name, (measured, settings))
        after_row, after_us = row["after_kernel"], round(after.us, 2)
        if name == OURS:
            after_row["us"] = after_us
        elif name == OURS_PORTABLE:
            after_row["portable"] = {"us": after_us}
        else:
            after_row["peers_us"][name] = after_us

    def _choices(self, name: str, gemm: Gemm) -> list[Settings]:
        """The usual ones stand beside saved settings, which may not suit another release of a peer."""
        choices, saved = self.worker.call(measure.choices, name, gemm, self.searching), self.saved.get(name, gemm)
        return [*choices, saved] if saved and saved not in choices else choices

    def _best(self, name: str, gemm: Gemm) -> Settings:
        choices = self._choices(name, gemm)
        if not choices:
            raise WorkerError("it has no kernel for this GEMM")
        best = min(choices, key=functools.partial(self._trial_us, name, gemm)) if choices[1:] else choices[0]
        if self.searching and name in PACKED_PEERS:
            self.saved.put(name, gemm, best)
        return best

    def _trial_us(self, name: str, gemm: Gemm, settings: Settings) -> float:
        try:
            us = self.worker.call(measure.time_gemm, name, gemm, settings, TRIAL).us
        except WorkerError as error:
            self._report(f"{name} {gemm} {settings}", error)
            return math.inf
        if self.verbose:
            log(f"{name} {gemm} {settings}: {us:.1f} us")
        return us

    def _report(self, what: str, error: WorkerError) -> None:
        log(f"{what} FAILED: {error}" + (f"\n{error.trace}" if self.verbose else ""))
