"""Times blockscale's dense and grouped GEMMs beside its peers on the same values, and checks every timed output."""

import argparse
import os
import sys
from pathlib import Path

from bench import measure, recording, timing
from bench.contenders import OURS, OURS_PORTABLE
from bench.gemm import cases
from bench.gemm.cases import Gemm
from bench.gemm.runner import Runner
from bench.results import FOLDER, Json, Results, SavedSettings, device_label, head_commit
from bench.runner import log
from bench.worker import Pool, Worker, WorkerError


def _gemms(options: argparse.Namespace) -> list[Gemm]:
    """Those with the same weights come together."""
    gemms = [cases.parse(text) for text in options.cases]
    if options.sweep:
        shapes = [shape for text in options.shapes for shape in cases.parse_shapes(text)]
        gemms += [
            Gemm(options.format or "nvfp4", m, *shape, activations=options.activations or "bf16")
            for shape in shapes or cases.SWEEP_SHAPES.values()
            for m in options.m or cases.SWEEP_ROWS
        ]
    elif options.shapes or options.m or options.format or options.activations:
        raise ValueError("--shapes, --m, --format and --activations need --sweep")
    gemms = list(dict.fromkeys(gemms or cases.GEMMS.values()))
    order = [gemm.case for gemm in gemms]
    return sorted(gemms, key=lambda gemm: order.index(gemm.case))


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gemm", description=__doc__)
    add, positive = parser.add_argument, recording.positive
    add("--cases", nargs="+", default=[], metavar="CASE", help=f"{cases.FORM}; default: {', '.join(cases.GEMMS)}")
    add("--sweep", action="store_true", help="the dense layers of three models at nine M, in shorter bursts")
    add("--shapes", nargs="+", default=[], metavar="SHAPE", help="NxK, or parts of a name like qwen3-32b/tp8/down")
    add("--m", nargs="+", type=positive, help=f"default: {' '.join(map(str, cases.SWEEP_ROWS))}")
    add("--format", choices=cases.FORMATS, help="of the sweep's weights; default: nvfp4")
    add("--activations", choices=("bf16", "fp8"), help="blockscale's, in the sweep; default: bf16")
    add("--contenders", nargs="+", choices=cases.NAMES, default=cases.NAMES, help="default: all")
    add("--search", action="store_true", help="try the peers' neighbouring settings too, and save the fastest")
    add("--settings", type=Path, metavar="FILE", help="default: bench/settings/DEVICE.json")
    recording.add_flags(parser)
    add("--jobs", type=positive, default=max((os.cpu_count() or 1) - 2, 1), help="processes that compile ahead")
    add("--timeout", type=positive, default=90, metavar="SECONDS", help="for one measurement or compilation")
    add("--verbose", action="store_true", help="print tracebacks, and the time of every setting that is tried")
    options = parser.parse_args(arguments)
    try:
        options.gemms = _gemms(options)
    except ValueError as error:
        parser.error(str(error))
    return options


def _summary(row: Json) -> str:
    def times(part: Json) -> str:
        named = {"roofline": part["floor_us"], "ours": part["us"], "portable": part.get("portable", {}).get("us")}
        return ", ".join(f"{name} {us:.1f}" for name, us in (named | part["peers_us"]).items() if us is not None)

    return f"{times(row)}; after a kernel: {times(row['after_kernel'])}; {row['kernel']}"


def run(options: argparse.Namespace, worker: Worker, pool: Pool) -> int:
    device, versions = worker.call(measure.describe_machine)
    file_name, commit = f"{device_label(device)}.json", options.commit or head_commit()
    runner = Runner(
        worker,
        names=list(dict.fromkeys(options.contenders)),
        pace=timing.SWEEP if options.sweep else timing.MEASURE,
        saved=SavedSettings(options.settings or FOLDER.with_name("settings") / file_name),
        searching=options.search,
        verbose=options.verbose,
    )
    header = {"device": device, "versions": versions | runner.versions()}
    results = Results(options.output or FOLDER / file_name, header)
    kinds = sorted({gemm.activations for gemm in options.gemms})
    tflops = {kind: worker.call(measure.tflops, kind) for kind in kinds}
    runner.start_compiling(options.gemms, pool)
    failed = False
    for gemm in options.gemms:
        row = runner.row(gemm, tflops[gemm.activations])
        log(f"{gemm}: {_summary(row)}")
        results.put(row | {"commit": commit})
        failed |= any(name in row["not_measured"] for name in (OURS, OURS_PORTABLE))
    return int(failed)


def main() -> int:
    options = parse_arguments()
    try:
        with Worker(options.timeout) as worker, Pool(options.jobs, options.timeout) as pool:
            return run(options, worker, pool)
    except (WorkerError, OSError, ValueError) as error:
        trace = error.trace if isinstance(error, WorkerError) and options.verbose else ""
        print(f"{trace}error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
