"""The flags that both benchmarks of whole models have."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import recording
from bench.models.seeded import MODELS


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--folder", type=Path, help="keeps the checkpoints, 32 GB, and the logs; default: a temporary one"
    )
    parser.add_argument("--rounds", type=int, default=5)
    recording.add_flags(parser)
    return parser


@contextlib.contextmanager
def scratch(options: argparse.Namespace) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(options.folder or temporary)
