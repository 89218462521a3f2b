"""Times the fused norm beside torch.compile and quack. Checks every output."""

import argparse
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bench import recording
from bench.measure import release_memory
from bench.results import FOLDER, Json, Results, device_label, head_commit
from bench.timing import MEASURE, time_burst
from bench.training import norms, quack_search
from bench.worker import Worker

SHAPES = ("2048x7168", "4096x7168", "2048x6144", "16384x7168")
PEERS = ("torch_compile", quack_search.NAME)


def _timed(call: Callable[[int], Sequence[Tensor]], calls: int) -> tuple[float, list[Sequence[Tensor]]]:
    def as_floats(index: int) -> list[Tensor]:  # So that bytes too can be filled with NaN.
        return [tensor.view(torch.bfloat16) if tensor.itemsize == 1 else tensor for tensor in call(index)]

    us, outputs = time_burst(as_floats, calls, MEASURE)
    return round(us, 2), outputs


def _compiled(case: norms.Case) -> norms.Step:
    torch.compiler.reset()
    return torch.compile(case.plain, fullgraph=True, dynamic=False)


def norm_row(name: str, sets: list[norms.Inputs], peers: Sequence[str]) -> Json:
    case, (rows, cols) = norms.CASES[name], sets[0].x.shape

    def measure(step: norms.Step, who: str) -> tuple[float, float]:
        us, outputs = _timed(lambda index: step(sets[index]), norms.SETS)
        return us, norms.checked(max(map(case.error, sets, outputs)), case.max_error, f"{who}'s {name}")

    us, error = measure(case.ours, "blockscale")
    copy_us, _ = _timed(lambda index: [sets[index].x.clone()], norms.SETS)
    row: Json = {"suite": "rmsnorm", "case": f"{name}/{cols}", "size": rows, "activations": "bf16", "us": us}
    row |= {"floor_us": round(case.copies * copy_us, 2), "copy_us": copy_us, "rel_error": error}
    row |= {"peers_us": {}, "peers_rel_error": {}, "not_measured": {}}
    if "torch_compile" in peers:
        try:
            measured = measure(_compiled(case), "torch.compile")
            row["peers_us"]["torch_compile"], row["peers_rel_error"]["torch_compile"] = measured
        except Exception as failure:  # A peer that fails loses only its own time.
            row["not_measured"]["torch_compile"] = repr(failure)[:200]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="*", default=SHAPES, metavar="ROWSxCOLS")
    add("--cases", nargs="*", default=list(norms.CASES), choices=list(norms.CASES))
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="quack has only the backward pass")
    recording.add_flags(parser)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")

    device = torch.cuda.get_device_name()
    results = Results(options.output or FOLDER / f"{device_label(device)}.json", {"device": device})

    def record(row: Json) -> None:
        results.put(row | {"commit": options.commit or head_commit()})
        print(
            row["case"],
            row["size"],
            f"{row['us']} us; copy time {row['floor_us']};",
            row["peers_us"],
            flush=True,
        )
        for name, why in row.get("not_measured", {}).items():
            print(f"  {name} was not measured: {why}", flush=True)

    shapes = [(int(rows), int(cols)) for rows, cols in (shape.split("x") for shape in options.shapes)]
    with_quack = quack_search.NAME in options.peers and "backward" in options.cases
    quack_changes = quack_search.compile_kernels(cols for _, cols in shapes) if with_quack else {}

    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()), Worker(quack_search.TIMEOUT_S) as worker:  # type: ignore[no-untyped-call]
        for rows, cols in shapes:
            sets = [norms.seeded_inputs(rows, cols, "cuda") for _ in range(norms.SETS)]
            for name in (name for name in norms.CASES if name in options.cases):
                row = norm_row(name, sets, options.peers)
                if name == "backward" and with_quack:
                    release_memory()  # Spent graphs hold most of the card, and the worker needs some.
                    quack_search.add_to_row(row, worker, rows, cols, quack_changes[cols])
                record(row)


if __name__ == "__main__":
    main()
