"""How long an eager call keeps the host, in microseconds. On the CPU that includes the work, so shapes are tiny."""

import argparse
from collections.abc import Callable

import blockscale
import torch

from bench import recording
from bench.results import Json
from bench.timing import host_us

SUITE = "host_python"


@torch.no_grad()
def measured_rows(device: str) -> list[Json]:
    width = 32 if device == "cpu" else 1024
    plain = torch.randn(width, width, device=device, dtype=torch.bfloat16)
    weight = blockscale.quantize(plain, "mxfp4")
    linear = blockscale.QuantLinear.from_weights(weight)
    moe = blockscale.MoE.from_weights([blockscale.Expert(weight, weight, weight)] * 32)
    row, rows = plain[:1], plain[:64]
    routing, routings = blockscale.route(row[:, :32], 4), blockscale.route(rows[:, :32], 4)
    logits, quantized = row[:, :32], blockscale.quantize(row, "mxfp8")
    calls: dict[tuple[str, int], Callable[[], object]] = {
        ("QuantLinear", 1): lambda: linear(row),
        ("QuantLinear", len(rows)): lambda: linear(rows),
        ("MoE", 1): lambda: moe(row, *routing),
        ("MoE", len(rows)): lambda: moe(rows, *routings),
        ("route", 1): lambda: blockscale.route(logits, 4),
        ("quantize", 1): lambda: blockscale.quantize(row, "mxfp8"),
        ("dequantize", 1): lambda: blockscale.dequantize(quantized),
        ("torch.nn.functional.linear", 1): lambda: torch.nn.functional.linear(row, plain),
    }
    return [
        {"suite": SUITE, "case": case, "size": size, "us": host_us(call, device)}
        for (case, size), call in calls.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    recording.add_flags(parser)
    options = parser.parse_args()
    recording.record(measured_rows(options.device), options.device, options, replacing=[SUITE])


if __name__ == "__main__":
    main()
