"""The held-out loss at which examples/train_language_model.py ends, in MXFP8 and in BF16."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import recording
from bench.results import Json

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/train_language_model.py"


def measured_row(device: str, *flags: str) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, str(EXAMPLE), f"--device={device}", f"--plot={folder}/losses.png", *flags]
        losses = json.loads(subprocess.check_output(words))
    return {
        "suite": "convergence",
        "case": EXAMPLE.name,
        "nats_per_byte": {"blockscale": losses["MXFP8"], "torch_bf16": losses["BF16"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training.convergence", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    recording.add_flags(parser)
    options = parser.parse_args()
    recording.record([measured_row(options.device)], options.device, options)


if __name__ == "__main__":
    main()
