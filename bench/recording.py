"""Puts a benchmark's rows into the results file of the device that it ran on."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench import command
from bench.results import FOLDER, Json, Results, device_label, head_commit


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bench/results/DEVICE.json")
    parser.add_argument("--commit", metavar="TEXT", help="what blockscale was built from; default: git's HEAD")


def record(rows: Iterable[Json], device: str, options: argparse.Namespace, replacing: Sequence[str] = ()) -> None:
    """Prints and writes each row as it comes. The file's earlier rows of the suites in `replacing` are dropped."""
    name, stamp = command.device_name(device), {"commit": options.commit or head_commit()}
    if device == "cpu":  # One file serves every CPU, so each row names its own.
        results, stamp["device"] = Results(options.output or FOLDER / "cpu.json", {}, replacing), name
    else:
        results = Results(options.output or FOLDER / f"{device_label(name)}.json", {"device": name}, replacing)
    for row in rows:
        results.put(row | stamp)
        print(json.dumps(row), flush=True)
