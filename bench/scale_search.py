"""The error of a trained model's weights in each format, with and without `quantize --search-scales`."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import command, recording
from bench.results import Json


def measured_rows(model: Path, name: str) -> Iterator[Json]:
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        with tempfile.TemporaryDirectory() as output:
            flags = ("--format", format, "--dialect", "modelopt", "--search-scales")
            search = command.report("quantize", model, output, *flags)["search"]
        yield {"suite": "scale_search", "case": f"{name}/{format}"} | search


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale_search", description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint that is not quantized")
    parser.add_argument("--name", help="what the results call it; default: its folder's name")
    recording.add_flags(parser)
    options = parser.parse_args()
    recording.record(measured_rows(options.model, options.name or options.model.resolve().name), "cpu", options)


if __name__ == "__main__":
    main()
