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
WRONG_BY = (4, 1, 0.25)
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


def calibration_rows(tool: Path, first_use: str, run: str) -> Iterator[Json]:
    """The choices on `run` from wrong rates, before and after they are fitted to the run `first_use`."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("first_use", "run")]
        for path, text in zip(paths, (first_use, run), strict=True):
            path.write_text(text)
        for factor in WRONG_BY:
            printed = subprocess.check_output([tool, "calibrate", *paths, f"--wrong-by={factor}"])
            before, after = (
                {name: round(regret[name], 3) for name in ("problems", "mean", "worst")}
                for regret in map(json.loads, printed.splitlines())
            )
            yield {"suite": "calibration", "case": f"{factor:g}", "before": before, "after": after}


def measured_run(tool: Path, *flags: str) -> str:
    problems = subprocess.check_output([tool, "problems", *flags], text=True)
    return subprocess.check_output([tool, "measure"], input=problems, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.selection", description=__doc__)
    parser.add_argument("--tool", type=Path, default=Path("build/bin/blockscale_fit"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=UNFITTED_SEED, help="default: %(default)s")
    parser.add_argument("--count", type=recording.positive, default=300, help="default: %(default)s")
    recording.add_flags(parser)
    options = parser.parse_args()
    run = measured_run(options.tool, f"--seed={options.seed}", f"--count={options.count}")
    first_use = measured_run(options.tool, "--of-first-use")
    rows = [*rows_of(options.tool, run), *calibration_rows(options.tool, first_use, run)]
    recording.record(rows, "cuda", options, replacing=["selection", "calibration"])


if __name__ == "__main__":
    main()
