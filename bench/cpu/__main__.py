"""Times blockscale's MoE layer on the CPU beside ggml and PyTorch, on the same threads, and checks every output."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from bench.cases import models
from bench.contenders.base import Sources
from bench.contenders.blockscale import Blockscale
from bench.contenders.grouped_mm_bf16 import GroupedMm
from bench.cpu import floors, ggml
from bench.cpu.measure import measure_model
from bench.reference import WrongOutputError
from bench.report import cpu as report
from bench.results import FOLDER, Results, head_commit


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    add = parser.add_argument
    add("--ggml", type=Path, required=True, metavar="DIR", help="holds libggml-base.so and libggml-cpu.so")
    add("--models", nargs="+", choices=models(), default=["gpt-oss-20b", "qwen3-30b"], metavar="MODEL")
    add("--tokens", nargs="+", type=int, default=[1, 4, 64, 512], metavar="T")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: PyTorch's")
    add("--seconds", type=float, default=6, help="the least time spent on each model and token count")
    add("--output", type=Path, default=FOLDER / "cpu.json", metavar="FILE", help="its moe rows are replaced at the end")
    options = parser.parse_args()
    if min(options.threads, *options.tokens) < 1:
        parser.error("--threads and --tokens must be positive")
    return options


def _run(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)  # blockscale follows it, and ggml is told.
    sources = Sources()
    peer = ggml.load(options.ggml)
    gflops = floors.gflops(options.threads)
    header = {
        "device": floors.device_name(),
        "threads": options.threads,
        "commit": head_commit(),
        "versions": {"blockscale": Blockscale.version(sources), "ggml": ggml.version(peer), "torch": torch.__version__},
        "gflops": gflops,
        "method": {"blockscale": Blockscale.covers, "ggml": ggml.COVERS, "torch": GroupedMm.covers},
    }
    rows = []
    for name in options.models:
        for row in measure_model(models()[name], options.tokens, sources, peer, gflops, options.seconds):
            print(
                f"{row['case']}@{row['size']} {row['activations']}: {row['us']} us; {row['peers_us']}", file=sys.stderr
            )
            rows.append(row)
    results = Results(options.output, header, replacing=["moe"])  # The floors and the thread count are one run's.
    for row in rows:
        results.put(row)
    print(report.markdown(header | {"rows": rows}))


def main() -> int:
    try:
        _run(_parse())
    except (OSError, RuntimeError, subprocess.CalledProcessError, WrongOutputError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
