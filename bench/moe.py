"""Times the MoE layer of blockscale and of its peers on this machine's GPU, and checks every timed output."""

import argparse
import os
import sys
from pathlib import Path

from bench import entries, measure, recording, reference, timing
from bench.cases import ROUTINGS, SWEEP_MODELS, TABLE_MODELS, TABLE_TOKENS, Cell, presets
from bench.contenders import FP8_PEER, NAMES, OURS, OURS_INVARIANT, PACKED_PEERS
from bench.contenders.base import Sources
from bench.floors import GEMM_SIZE
from bench.results import FOLDER, Results, SavedSettings, device_label, head_commit
from bench.runner import Runner, log
from bench.worker import Worker, WorkerError

BENCH = Path(__file__).resolve().parent

METHOD = {
    "time": (
        f"Microseconds per call: the median of {timing.MEASURE.samples} replays of a CUDA graph of 8 to "
        f"{timing.COPIES * timing.MAX_DRAWS} calls, with the card idle for {timing.MEASURE.rest:g} replays' time "
        f"before each. The calls rotate over {timing.COPIES} copies of the weights and over routings, so L2 is cold."
    ),
    "floor": (
        "In moe and gemm rows, floor_us is the cuBLAS roofline: the larger of the time of a kernel that only reads the "
        f"weights in use, and the arithmetic at the rate of cuBLAS BF16 on {GEMM_SIZE}^3. Both are measured in the "
        "same run and in the same way."
    ),
    "check": (
        "Every timed call's output against float32 PyTorch on the decoded weights: relative L2 error at most "
        f"{reference.MAX_ERROR}, and at most {reference.MAX_TOKEN_ERROR} for any one token."
    ),
    "fp8": (
        "With FP8 activations the roofline's rate is that of torch._scaled_mm in E4M3 with fast accumulation, on "
        f"{GEMM_SIZE}^3. The reference is unquantized, and limits are {reference.FP8_LAYER_SLACK:g} times as wide, "
        f"or {reference.fp8_slack(reference.FP8_LAYER_SLACK, 'nvfp4'):.1f} times for NVFP4, whose weights are rounded."
    ),
    "sweep": (
        f"A sweep takes the median of {timing.SWEEP.samples} replays, or of as few as add up to "
        f"{timing.SWEEP.enough_seconds * 1e3:g} ms, and large layers have only {timing.COPIES} calls in a burst."
    ),
}


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _cells(text: str) -> list[entries.Entry]:
    try:
        return entries.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _entries(options: argparse.Namespace) -> list[entries.Entry]:
    listed = [entry for some in options.cells for entry in some]
    if listed and not (options.sweep or options.models or options.tokens or options.routing):
        return entries.merged(listed)
    grid = [
        entries.Entry(Cell(presets()[model], tokens, routing))
        for model in options.models or (SWEEP_MODELS if options.sweep else TABLE_MODELS)
        for routing in options.routing or ["uniform"]
        for tokens in options.tokens or TABLE_TOKENS
    ]
    return entries.merged(grid + listed)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.moe", description=__doc__)
    add = parser.add_argument
    add("--sweep", action="store_true", help="the models that people serve, in shorter bursts, beside packed peers")
    add("--models", nargs="+", choices=list(presets()), help="default: the table's four, or the sweep's")
    add("--tokens", nargs="+", type=recording.positive, help="default: the table's eight")
    add("--routing", nargs="+", choices=ROUTINGS, help="default: uniform")
    add("--cells", nargs="+", type=_cells, default=[], metavar="CELL", help=f"{entries.FORM}; alone, only these")
    add("--contenders", nargs="+", choices=[*NAMES, FP8_PEER], help="default: all; in a sweep, none on BF16 weights")
    add("--triton-kernels", type=_absolute, metavar="DIR", help="the folder that holds the triton_kernels package")
    add("--triton-kernels-revision", default="unknown", metavar="TEXT", help="recorded as its version")
    add("--search", action="store_true", help="first search the peers' settings, and save the fastest")
    add("--settings", type=Path, metavar="FILE", help="default: bench/settings/DEVICE.json")
    recording.add_flags(parser)
    add("--jobs", type=recording.positive, default=os.cpu_count() or 1, help="processes that compile ahead; 1: none")
    add("--stop-after", choices=("compile", "search"), help="only fill the JIT caches, or only save the settings")
    add("--timeout", type=recording.positive, default=120, metavar="SECONDS", help="for one measurement or compilation")
    add("--verbose", action="store_true", help="print tracebacks, and every time that a search takes")
    options = parser.parse_args()
    if options.stop_after == "search" and not options.search:
        parser.error("--stop-after search needs --search")
    options.contenders = options.contenders or [*((OURS, *PACKED_PEERS) if options.sweep else NAMES), FP8_PEER]
    return options


def _run(options: argparse.Namespace, worker: Worker) -> int:
    device, versions = worker.call(measure.describe_machine)
    file_name = f"{device_label(device)}.json"
    wanted = _entries(options)
    activations = sorted({entry.activations for entry in wanted})
    runner = Runner(
        worker,
        Sources(options.triton_kernels, options.triton_kernels_revision),
        entries=wanted,
        names=[name for name in dict.fromkeys(options.contenders) if name != FP8_PEER or "fp8" in activations],
        saved=SavedSettings(options.settings or BENCH / "settings" / file_name),
        verbose=options.verbose,
        pace=timing.SWEEP if options.sweep else timing.MEASURE,
    )
    contender_versions, covers = runner.describe_contenders()
    if not contender_versions:
        raise ValueError("no contender could be loaded")
    tflops, commit = {kind: worker.call(measure.tflops, kind) for kind in activations}, options.commit or head_commit()
    log(f"{device}: cuBLAS runs at " + ", ".join(f"{rate:.0f} TFLOP/s in {kind}" for kind, rate in tflops.items()))
    header = {
        "device": device,
        "commit": commit,
        "versions": versions | contender_versions,
        **{f"{kind}_tflops": round(rate, 1) for kind, rate in tflops.items()},
        "method": METHOD | {"covers": covers},
    }
    output = options.output or FOLDER / file_name
    results = Results(output, header)
    if options.jobs > 1 or options.stop_after == "compile":
        runner.compile(options.search, options.jobs, options.timeout)
    if options.search and options.stop_after != "compile":
        runner.search()
    if options.stop_after is not None:
        return 0
    rows = runner.measure(results, tflops, commit)
    log(f"wrote {output}; not measured: {sum(len(row['not_measured']) for row in rows)}")
    return int(any(name in row["not_measured"] for row in rows for name in (OURS, OURS_INVARIANT)))


def main() -> int:
    options = _parse_arguments()
    try:
        with Worker(options.timeout) as worker:
            return _run(options, worker)
    except (WorkerError, OSError, ValueError) as error:
        trace = error.trace if isinstance(error, WorkerError) and options.verbose else ""
        print(f"{trace}error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
