"""How long an eager call keeps the host, in microseconds. On the CPU that includes the work, so shapes are tiny."""

import argparse
import json
from collections.abc import Callable

import blockscale
import torch

from bench.timing import host_us


@torch.no_grad()
def measure(device: str) -> dict[str, float]:
    width = 32 if device == "cpu" else 1024
    plain = torch.randn(width, width, device=device, dtype=torch.bfloat16)
    weight = blockscale.quantize(plain, "mxfp4")
    linear = blockscale.QuantLinear.from_weights(weight)
    moe = blockscale.MoE.from_weights([blockscale.Expert(weight, weight, weight)] * 32)
    row, rows = plain[:1], plain[:64]
    routing, routings = blockscale.route(row[:, :32], 4), blockscale.route(rows[:, :32], 4)
    logits, quantized = row[:, :32], blockscale.quantize(row, "mxfp8")
    calls: dict[str, Callable[[], object]] = {
        "torch.nn.functional.linear": lambda: torch.nn.functional.linear(row, plain),
        "QuantLinear, 1 row": lambda: linear(row),
        f"QuantLinear, {len(rows)} rows": lambda: linear(rows),
        "MoE, 1 token": lambda: moe(row, *routing),
        f"MoE, {len(rows)} tokens": lambda: moe(rows, *routings),
        "route": lambda: blockscale.route(logits, 4),
        "quantize": lambda: blockscale.quantize(row, "mxfp8"),
        "dequantize": lambda: blockscale.dequantize(quantized),
    }
    return {name: host_us(call, device) for name, call in calls.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    print(json.dumps(measure(parser.parse_args().device), indent=2))
