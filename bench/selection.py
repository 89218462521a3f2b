"""Times every kernel on seeded problems, and records how much slower the chosen one is than the best."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import recording
from bench.results import Json

UNFITTED_SEED = 1000  # docs/internals/selection.md fits the constants to another seed's problems.
CASES = {"gemm": "dense GEMMs", "moe": "MoE layers"}


def rows_of(tool: Path, run: str) -> Iterator[Json]:
    """`run` is what `blockscale_fit measure` printed: the device, then a sample on each line."""
    device, *samples = run.splitlines()
    for operation, case in CASES.items():
        with tempfile.NamedTemporaryFile("w") as part:
            print(
                device, *(line for line in samples if json.loads(line)["operation"] == operation), sep="\n", file=part
            )
            part.flush()
            regret = json.loads(subprocess.check_output([tool, "check", part.name]))
        figures = {name: round(regret[name], 3) for name in ("mean", "worst")}
        worst = {f"worst_{name}": regret[name] for name in ("chosen", "fastest")}
        yield {"suite": "selection", "case": case, "size": regret["problems"], **figures, **worst}


def measured_run(tool: Path, seed: int, count: int) -> str:
    problems = subprocess.check_output([tool, "problems", f"--seed={seed}", f"--count={count}"], text=True)
    return subprocess.check_output([tool, "measure"], input=problems, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.selection", description=__doc__)
    parser.add_argument("--tool", type=Path, default=Path("build/bin/blockscale_fit"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=UNFITTED_SEED, help="default: %(default)s")
    parser.add_argument("--count", type=recording.positive, default=300, help="default: %(default)s")
    recording.add_flags(parser)
    options = parser.parse_args()
    run = measured_run(options.tool, options.seed, options.count)
    recording.record(rows_of(options.tool, run), "cuda", options, replacing=["selection"])


if __name__ == "__main__":
    main()
