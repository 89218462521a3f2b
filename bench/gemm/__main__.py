"""Times blockscale's dense and grouped GEMMs beside BF16 on the same values, and checks every timed output."""

import argparse
import sys

from bench import measure, recording
from bench.contenders import OURS
from bench.gemm.cases import GEMMS, Gemm
from bench.gemm.measure import time_gemm
from bench.results import FOLDER, Json, Results, device_label, head_commit
from bench.runner import empty_row, log, record
from bench.worker import Worker, WorkerError


def measured_row(worker: Worker, gemm: Gemm, tflops: float) -> Json:
    read_us, math_us = worker.call(measure.time_read, gemm.weight_bytes), gemm.flops / tflops / 1e6
    row = {"suite": "gemm", "case": gemm.case, "size": gemm.m, "activations": gemm.activations}
    row |= empty_row([OURS, gemm.peer], read_us, math_us)
    for name in (OURS, gemm.peer):
        try:
            record(row, name, (worker.call(time_gemm, name, gemm), {}))
        except WorkerError as error:
            log(f"{name} {gemm} FAILED: {error}\n{error.trace}")
            record(row, name, str(error))
    ours = f"{row['us']} us, error {row['rel_error']}, {row['kernel']}"
    log(f"{gemm}: {ours}; roofline {row['floor_us']}; {row['peers_us']}")
    return row


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gemm", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(GEMMS), default=list(GEMMS), metavar="CASE", help=", ".join(GEMMS))
    recording.add_flags(parser)
    return parser.parse_args()


def _run(options: argparse.Namespace, worker: Worker) -> int:
    gemms, commit = [GEMMS[name] for name in options.cases], options.commit or head_commit()
    device, versions = worker.call(measure.describe_machine)
    output = options.output or FOLDER / f"{device_label(device)}.json"
    results = Results(output, {"device": device, "versions": versions})
    tflops = {kind: worker.call(measure.tflops, kind) for kind in sorted({gemm.activations for gemm in gemms})}
    failed = False
    for gemm in gemms:
        row = measured_row(worker, gemm, tflops[gemm.activations])
        results.put(row | {"commit": commit})
        failed |= OURS in row["not_measured"]
    return int(failed)


def main() -> int:
    options = _parse_arguments()
    try:
        with Worker(timeout_s=60) as worker:
            return _run(options, worker)
    except (WorkerError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
