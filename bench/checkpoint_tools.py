"""Times the checkpoint tools on made-up models, and quantize beside compressed-tensors on the same cores."""

import argparse
import importlib
import importlib.metadata
import json
import math
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench import command, recording
from bench.results import Json

MIB = 1 << 20
HIDDEN, WIDTH = 2048, 8192
LAYER_MIB = 6 * HIDDEN * WIDTH // MIB
LAYER = "model.layers.0.mlp."
Shapes = dict[str, tuple[str, list[int]]]

# A child's peak memory counts that of the process that started it, so a small one does.
LAUNCHER = """
import os, resource, sys, time
cap, start = int(sys.argv[1]), time.perf_counter()
if (child := os.fork()) == 0:
    if cap:
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.execv(sys.argv[2], sys.argv[2:])
_, status, used = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mib: float | None = None

    def row(self, case: str, size: int) -> Json:
        times = {"us": round(self.wall_s * 1e6), "cpu_us": round(self.cpu_s * 1e6)}
        return {"suite": "checkpoint_tools", "case": case, "size": size, **times, "peak_mib": self.peak_mib}


@dataclass(frozen=True)
class Bench:
    command: Path
    scratch: Path
    rounds: int

    def run(self, *args: object, refusal: str | None = None) -> Cost:
        """A refusal must hold that text, and is asked for under a cap of 1 GiB."""
        words = [sys.executable, "-S", "-c", LAUNCHER, 1024 * MIB if refusal else 0, self.command, *args]
        result = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
        status, wall_s, cpu_s, peak_kib = map(float, result.stdout.split())
        if (status != 0) != bool(refusal) or (refusal or "") not in result.stderr:
            raise RuntimeError(f"{args} ended with {status:.0f}: {result.stderr}")
        return Cost(wall_s, cpu_s, peak_kib / 1024)

    def best(self, trial: Callable[[], Cost]) -> Cost:
        """The least of each time, and the most memory. The last round's output is left in `out`."""
        costs = []
        for _ in range(self.rounds):
            shutil.rmtree(self.scratch / "out", ignore_errors=True)
            costs.append(trial())
        peaks = [cost.peak_mib for cost in costs if cost.peak_mib]
        return Cost(min(cost.wall_s for cost in costs), min(cost.cpu_s for cost in costs), max(peaks, default=None))

    def new_folder(self, config: dict[str, object]) -> Path:
        folder = self.scratch / "model"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def hollow_model(self, shapes: Shapes, top_k: int = 1) -> Path:
        """Its tensors are a hole in the file."""
        folder = self.new_folder({"model_type": "granitemoe", "hidden_act": "silu", "num_experts_per_tok": top_k})
        header, end = {}, 0
        for name, (dtype, shape) in shapes.items():
            begin, end = end, end + math.prod(shape) * (2 if dtype == "BF16" else 1)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        write_padded(folder / "model.safetensors", struct.pack("<Q", len(text)) + text, 8 + len(text) + end)
        return folder

    def dense_model(self, layers: int) -> Path:
        """Gaussian weights in BF16, a shard for each layer."""
        folder = self.new_folder({"model_type": "llama"})
        torch.manual_seed(0)
        shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
        weights = {part: (torch.randn(shape) / 50).bfloat16() for part, shape in shapes.items()}
        index: dict[str, str] = {}
        for layer in range(layers):
            shard = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
            tensors = {f"model.layers.{layer}.mlp.{part}_proj.weight": value for part, value in weights.items()}
            save_file(tensors, folder / shard, metadata={"format": "pt"})
            index |= dict.fromkeys(tensors, shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
        return folder


def write_padded(path: Path, start: bytes, size: int) -> None:
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def mxfp4(module: str, rows: int = 32, cols: int = 32) -> Shapes:
    return {f"{module}.weight": ("U8", [rows, cols // 2]), f"{module}.weight_scale": ("U8", [rows, cols // 32])}


def moe(layers: int, experts: int, quantized: bool = True) -> Shapes:
    shapes: Shapes = {}
    for prefix in (f"model.layers.{layer}.mlp." for layer in range(layers)):
        shapes[f"{prefix}router.layer.weight"] = ("BF16", [experts, 32])
        for module in (f"{prefix}experts.{e}.{part}_proj" for e in range(experts) for part in ("gate", "up", "down")):
            shapes |= mxfp4(module) if quantized else {f"{module}.weight": ("BF16", [32, 32])}
    return shapes


def many_tensors(bench: Bench) -> Iterator[Json]:
    for experts in (51, 510):
        folder = bench.hollow_model(shapes := moe(66, experts))
        yield bench.best(partial(bench.run, "inspect", folder)).row("inspect", len(shapes))
    for experts in (102, 1020):
        folder = bench.hollow_model(shapes := moe(66, experts, quantized=False))
        trial = partial(bench.run, "quantize", folder, bench.scratch / "out", "--format", "nvfp4")
        yield bench.best(trial).row("quantize_tiny", len(shapes))


def tenfold(bench: Bench) -> Iterator[Json]:
    for layers in (2, 20):
        trial = partial(bench.run, "quantize", bench.dense_model(layers), bench.scratch / "out", "--format", "nvfp4")
        yield bench.best(trial).row("quantize_large", layers * LAYER_MIB)


def peer(bench: Bench) -> Iterator[Json]:
    """llmcompressor's model_free_ptq is compressed-tensors' own converter, run file by file with no model loaded."""
    model_free_ptq = importlib.import_module("llmcompressor").model_free_ptq  # Takes seconds, which are not counted.

    def theirs(scheme: str) -> Cost:
        before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        model_free_ptq(folder, out, scheme=scheme, device="cpu")
        wall_s, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        return Cost(wall_s, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)

    def output() -> dict[str, torch.Tensor]:
        shards = (load_file(shard) for shard in out.glob("*.safetensors"))
        return {name: value.reshape(-1).view(torch.uint8).clone() for shard in shards for name, value in shard.items()}

    folder, out = bench.dense_model(2), bench.scratch / "out"
    for name in ("nvfp4", "mxfp4", "mxfp8"):
        flags = ["--format", name, "--dialect", "compressed-tensors"]
        row = bench.best(partial(bench.run, "quantize", folder, out, *flags)).row(name, 2 * LAYER_MIB)
        ours = output()
        cost = bench.best(partial(theirs, f"{name.upper()}A16"))
        same = sum(int((ours[key] == value).sum()) for key, value in output().items())
        yield row | {
            "suite": "quantize",
            "peers_us": {"compressed_tensors": round(cost.wall_s * 1e6)},
            "peer_version": importlib.metadata.version("compressed-tensors"),
            "bytes_equal": same / sum(map(len, ours.values())),
        }


def refusals(bench: Bench) -> Iterator[Cost]:
    def refuse(limit: int, *flags: object) -> Cost:
        return bench.best(partial(bench.run, "run", bench.scratch / "model", *flags, refusal=str(limit)))

    for shapes, top_k, limit in [
        (moe(1, 8193), 1, 8192),
        (moe(1, 128), 65, 64),
        (mxfp4(f"{LAYER}gate_proj", rows=2**20 + 1), 1, 2**20),
        (mxfp4(f"{LAYER}gate_proj", cols=2**20 + 32), 1, 2**20),
    ]:
        bench.hollow_model(shapes, top_k)
        yield refuse(limit)
    folder = bench.hollow_model(moe(1, 1))
    yield refuse(2**24, "--tokens", 2**24 + 1)
    (folder / "config.json").write_text("[" * 129 + "]" * 129)
    yield refuse(128)
    write_padded(folder / "config.json", b"{", 512 * MIB + 1)
    yield refuse(512 * MIB)
    write_padded(folder / "model.safetensors", struct.pack("<Q", 256 * MIB + 1) + b"{", 256 * MIB + 9)
    yield refuse(256 * MIB)


def limits(bench: Bench) -> Iterator[Json]:
    costs = list(refusals(bench))
    yield max(costs, key=lambda cost: cost.wall_s).row("refusal", len(costs))


SUITES = {suite.__name__: suite for suite in (many_tensors, tenfold, peer, limits)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoint_tools", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="by default all")
    add("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="the best of this many is shown")
    add("--scratch", type=Path, metavar="DIR", help="where to keep 3 GB for a while; by default the temporary folder")
    recording.add_flags(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        bench = Bench(command.path(), Path(scratch), options.rounds)
        recording.record((row for suite in options.suites for row in SUITES[suite](bench)), "cpu", options)


if __name__ == "__main__":
    main()
