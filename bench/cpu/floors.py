"""This machine's ceilings, as the `blockscale` command's probes measure them."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench.cases import MODELS, Cell
from bench.routing import experts_used

FLAGS = {"bf16": "as-given", "int8": "int8"}
PROBED = MODELS["gpt-oss-20b"]


@dataclass(frozen=True)
class Ceilings:
    read_gb_per_s: float
    gflops: dict[str, float]  # By the type of the activations.

    def read_us(self, cell: Cell) -> float:
        return experts_used(cell) * cell.model.expert_bytes / self.read_gb_per_s / 1e3

    def math_us(self, cell: Cell, activations: str) -> float:
        return cell.flops / self.gflops[activations] / 1e3


def measure(command: Path, threads: int, repeats: int = 2) -> Ceilings:
    """The best of a few runs. One token's floor is the time to read its experts."""
    read_us, gflops = [], dict.fromkeys(FLAGS, 0.0)
    for activations, flag in [*FLAGS.items()] * repeats:
        flags = ["--operation=moe", "--device=cpu", f"--model={PROBED.name}", "--tokens=1", f"--activations={flag}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        report = json.loads(subprocess.check_output([command, "bench", *flags, "--json"], env=environment))
        read_us.append(report["rows"][0]["floor_us"])
        gflops[activations] = max(gflops[activations], round(report["tflops"] * 1e3, 1))
    return Ceilings(round(PROBED.top_k * PROBED.expert_bytes / min(read_us) / 1e3, 1), gflops)


def device_name(command: Path) -> str:
    cpu = json.loads(subprocess.check_output([command, "doctor", "--json"]))["cpu"]
    return f"{cpu['name']} ({', '.join(cpu['features'])})"
