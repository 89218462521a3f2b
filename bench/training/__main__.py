"""Times the fused norm beside torch.compile, and the MXFP8 linear layer beside BF16. Checks every timed output."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from bench.results import Json, Results, device_label, head_commit
from bench.timing import MEASURE, time_burst
from bench.training import linear, norms

SHAPES = ("2048x7168", "4096x7168", "2048x6144", "16384x7168")
LINEAR_ROWS, LINEAR_FEATURES = 4096, 7168
SETS = 8  # Of inputs and outputs, so that L2 is cold.


def _checked(error: float, limit: float, what: str) -> float:
    if not error <= limit:
        raise ArithmeticError(f"{what} is wrong: its relative error is {error:.3g}, and {limit} is allowed")
    return round(error, 5)


def _timed(call: Callable[[int], Sequence[Tensor]], calls: int) -> tuple[float, list[Sequence[Tensor]]]:
    def as_floats(index: int) -> list[Tensor]:  # So that bytes too can be filled with NaN.
        return [tensor.view(torch.bfloat16) if tensor.itemsize == 1 else tensor for tensor in call(index)]

    us, outputs = time_burst(as_floats, calls, MEASURE)
    return round(us, 2), outputs


def _compiled(case: norms.Case) -> norms.Step:
    torch.compiler.reset()
    return torch.compile(case.plain, fullgraph=True, dynamic=False)


def norm_row(name: str, sets: list[norms.Inputs]) -> Json:
    case, (rows, cols) = norms.CASES[name], sets[0].x.shape

    def measure(step: norms.Step, who: str) -> tuple[float, float]:
        us, outputs = _timed(lambda index: step(sets[index]), SETS)
        return us, _checked(max(map(case.error, sets, outputs)), case.max_error, f"{who}'s {name}")

    us, error = measure(case.ours, "blockscale")
    copy_us, _ = _timed(lambda index: [sets[index].x.clone()], SETS)
    row: Json = {"suite": "rmsnorm", "case": f"{name}/{cols}", "size": rows, "activations": "bf16", "us": us}
    row |= {"floor_us": round(case.copies * copy_us, 2), "copy_us": copy_us, "rel_error": error, "peers_us": {}}
    try:
        peer_us, peer_error = measure(_compiled(case), "torch.compile")
    except Exception as failure:  # A peer that fails loses only its own time.
        return row | {"not_measured": {"torch_compile": repr(failure)[:200]}}
    return row | {"peers_us": {"torch_compile": peer_us}, "peers_rel_error": {"torch_compile": peer_error}}


def linear_row() -> Json:
    step = linear.LinearStep(LINEAR_ROWS, LINEAR_FEATURES, "cuda")
    us, outputs = _timed(lambda _: step.run("blockscale"), 2)
    bf16_us, _ = _timed(lambda _: step.run("torch_bf16"), 2)
    row = {"suite": "train", "case": f"linear/{LINEAR_FEATURES}", "size": LINEAR_ROWS, "activations": "mxfp8", "us": us}
    return row | {
        "floor_us": bf16_us,
        "peers_us": {"torch_bf16": bf16_us},
        "rel_error": _checked(max(map(step.error, outputs)), linear.MAX_ERROR, "blockscale's linear layer"),
        "saved_bytes": {name: step.saved_bytes(name) for name in step.layers},
        "peak_bytes": {name: step.peak_bytes(name) for name in step.layers},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="*", default=SHAPES, metavar="ROWSxCOLS", help="of the norm")
    add("--cases", nargs="*", default=[*norms.CASES, "linear"], choices=[*norms.CASES, "linear"])
    add("--output", type=Path, metavar="FILE", help="default: bench/results/DEVICE.json")
    add("--commit", metavar="TEXT", help="what the package was built from; default: git's HEAD")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")

    device = torch.cuda.get_device_name()
    results = Results(
        options.output or Path(__file__).parents[1] / f"results/{device_label(device)}.json", {"device": device}
    )

    def record(row: Json) -> None:
        results.put(row | {"commit": options.commit or head_commit()})
        print(row["case"], row["size"], f"{row['us']} us; floor {row['floor_us']};", row["peers_us"], flush=True)

    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        if "linear" in options.cases:
            record(linear_row())
        for shape in options.shapes:
            rows, cols = map(int, shape.split("x"))
            sets = [norms.seeded_inputs(rows, cols, "cuda") for _ in range(SETS)]
            for name in norms.CASES:
                if name in options.cases:
                    record(norm_row(name, sets))


if __name__ == "__main__":
    main()
