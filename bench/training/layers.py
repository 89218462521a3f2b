"""Times both passes through linear layers and experts beside BF16. Checks every output."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from bench import recording
from bench.cases import models
from bench.measure import release_memory
from bench.results import Json
from bench.timing import MEASURE, time_burst
from bench.training import experts, linear
from bench.training.norms import checked

LINEARS = ((4096, 7168, 7168), (8192, 14336, 4096), (2048, 2048, 2048))  # Rows, outputs and inputs.
MODELS = ("gpt-oss-20b", "qwen3-30b")
TOKENS = {"mxfp8": 8192, "packed": 4096}
EAGER_ROUNDS, EAGER_CALLS = 61, 100

Step = Callable[[], Sequence[Tensor]]


def timed(step: Step, error_of: Callable[[Sequence[Tensor]], float], limit: float, what: str) -> tuple[float, float]:
    us, outputs = time_burst(lambda _: step(), 2, MEASURE)
    return round(us, 1), checked(max(map(error_of, outputs)), limit, what)


def eager_us(steps: Mapping[str, Step]) -> dict[str, float]:
    """Without a graph, so that the host's time counts wherever it is the longer. They take turns, since that drifts."""

    def round_us(step: Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / EAGER_CALLS * 1e6

    rounds = [{name: round_us(step) for name, step in steps.items()} for _ in range(EAGER_ROUNDS)]
    return {name: round(statistics.median(one[name] for one in rounds), 1) for name in steps}


def linear_row(rows: int, outputs: int, inputs: int) -> Json:
    step = linear.LinearStep(rows, outputs, inputs, "cuda")

    def measure(name: str, **options: bool) -> tuple[float, float]:
        return timed(functools.partial(step.run, name, **options), step.error, linear.MAX_ERROR, f"{name}'s layer")

    names = ("blockscale", "torch_bf16")
    (us, error), (bf16_us, _) = map(measure, names)
    row: Json = {"suite": "train", "case": f"linear/{outputs}x{inputs}", "size": rows, "activations": "mxfp8"}
    row |= {"us": us, "peers_us": {"torch_bf16": bf16_us}, "rel_error": error, "exact_us": measure("exact")[0]}
    if bf16_us < 1000:  # The host can only limit a short step.
        row["eager_us"] = eager_us({name: functools.partial(step.run, name) for name in names})
    row["saved_bytes"] = {name: step.saved_bytes(name) for name in names}
    row["peak_bytes"] = {name: step.peak_bytes(name) for name in names}
    row["peak_bytes"]["kept_weight"] = step.peak_bytes("blockscale", is_first_microbatch=True)
    return row | {"kept_weight_us": measure("blockscale", is_first_microbatch=False)[0]}


def experts_row(name: str, kind: str, compiles: bool) -> Json:
    step = experts.ExpertsStep(models()[name], kind, TOKENS[kind], "cuda")

    def measure(layer: experts.Layer, who: str) -> tuple[float, float]:
        return timed(functools.partial(step.run, layer), step.error, experts.MAX_ERROR[kind], f"{who}'s {kind} {name}")

    def compiled_us(layer: experts.Layer, who: str) -> float:
        torch.compiler.reset()
        return measure(torch.compile(layer, fullgraph=True, dynamic=False), who)[0]

    us, error = measure(step.ours, "blockscale")
    row: Json = {"size": TOKENS[kind], "us": us, "rel_error": error}
    row["peers_us"] = {"torch_bf16": measure(step.plain, "PyTorch")[0]}
    if compiles:
        row["peers_us"]["torch_compile"] = compiled_us(step.plain, "torch.compile")
    if kind == "packed":
        forward_us, _ = time_burst(lambda _: [step.ours(step.x, step.ids, step.weights)], 2, MEASURE)
        return {"suite": "lora", "case": name, "activations": "bf16"} | row | {"forward_us": round(forward_us, 1)}
    if compiles:
        row["compiled_us"] = compiled_us(step.ours, "compiled blockscale")
    products = experts.ProductsStep(step)
    row["products_us"] = {
        who: timed(functools.partial(products.run, who == "blockscale"), products.error, linear.MAX_ERROR, who)[0]
        for who in ("blockscale", "torch_bf16")
    }
    return {"suite": "train", "case": f"experts/{name}", "activations": "mxfp8"} | row


def measured_rows(cases: Sequence[str], compiles: bool) -> Iterator[Json]:
    torch.manual_seed(0)
    jobs = [functools.partial(linear_row, *shape) for shape in LINEARS if "linear" in cases]
    jobs += [
        functools.partial(experts_row, name, kind, compiles) for kind in TOKENS if kind in cases for name in MODELS
    ]
    for job in jobs:
        yield job()
        release_memory()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training.layers", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["linear", *TOKENS], choices=["linear", *TOKENS])
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    recording.add_flags(parser)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        recording.record(measured_rows(options.cases, not options.no_compile), "cuda", options)


if __name__ == "__main__":
    main()
