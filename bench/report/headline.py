"""The README's figures."""
# ruff: noqa: RUF001 (The text has multiplication signs.)

import statistics
from collections.abc import Iterable

from bench.contenders import FP4_PEERS, OURS
from bench.report import moe, tables
from bench.report.rows import of_suite
from bench.results import Json, device_label


def _speeds(rows: Iterable[Json], peer: str) -> str:
    """The range of our speed over a peer's, or one number if its ends round to the same."""
    speeds = [speed for row in rows if (speed := moe.speedup([peer], row))]
    if not speeds:
        raise ValueError(f"the README quotes the speed over {peer}, but no such row has both times")
    return " to ".join(dict.fromkeys(f"{speed:.1f}" for speed in (min(speeds), max(speeds)))) + "×"


def _mean(values: Iterable[float | None]) -> float:
    return statistics.geometric_mean(value for value in values if value is not None)


def whole_models(results: Json) -> str:
    rows = of_suite(results, "serve", "generate")
    cells = {(row["suite"], row["case"], row.get("size"), row.get("activations")): row for row in rows}

    def line(model: str) -> list[str]:
        def gain(phase: str, size: int) -> str:
            row = cells["serve", f"{model}/{phase}", size, "bf16"]
            return f"{row['peers_us']['vllm'] / row['us']:.2f}×"

        decode = cells["generate", f"{model}/decode", 1, "bf16"]
        rates = f"{1e6 / decode['us']:.0f}, up from {1e6 / decode['peers_us']['eager']:.0f} without its graph"
        return [model, gain("decode", 1), gain("decode", 32), gain("prefill", 8192), rates]

    header = [f"on an {device_label(results['device']).upper()}", "[vLLM](docs/vllm.md#speed): 1 sequence"]
    header += ["32 sequences", "prefill", "[`generate`](docs/models.md#speed), tokens/s"]
    return tables.table(header, [line(model) for model in sorted({row["case"].split("/")[0] for row in rows})])


def training(results: Json) -> str:
    def speeds(suite: str, prefix: str) -> str:
        rows = [row for row in of_suite(results, suite) if row["case"].startswith(prefix) and "peers_us" in row]
        return _speeds((row for row in rows if row["size"] >= 4096), "torch_bf16")

    return f"""\
Both passes of [training](docs/training.md#speed), over eager BF16 on an {device_label(results["device"]).upper()}: \
{speeds("train", "linear/")} for large linear layers in MXFP8,
{speeds("train", "experts/")} for experts, and {speeds("lora", "")} through \
[frozen FP4 experts](docs/finetuning.md#speed)."""


def gpu(results: Json) -> str:
    cases = moe.rows_by_case(results)
    table = [row for rows in cases.values() for row in rows]
    speeds = [moe.speedup(FP4_PEERS, row) for row in table]
    sizes = [row["size"] for row in table]
    fp8 = [row for row in of_suite(results, "moe") if row["activations"] == "fp8" and "gpt-oss" in row["case"]]
    fp4 = [row for row in of_suite(results, "gemm") if "fp4/" in row["case"] and row["activations"] == "bf16"]
    gemv = [row for row in fp4 if row["case"].endswith("/8192x8192") and row["size"] <= 16]
    square = [row for row in fp4 if row["case"].endswith(f"/{row['size']}x{row['size']}")]
    modes = {(row["case"], row["size"], row["activations"]): row["us"] for row in of_suite(results, "gemm")}
    nvfp4_gain = modes["nvfp4/8192x8192", 8192, "bf16"] / modes["nvfp4/8192x8192", 8192, "fp8"]
    return f"""\
On an {device_label(results["device"]).upper()}, over {len(cases)} MoE models at {min(sizes)} to {max(sizes)} tokens, \
a W4A16 layer takes {_mean(moe.over_roofline(OURS, row) for row in table):.2f}× the time of
[the roofline](docs/performance.md#method), the larger of memory time and tensor-core time, in the geometric mean.
That is {_mean(speeds):.2f}× as fast as the faster of OpenAI's triton_kernels and Humming, and ahead of both in \
{sum((speed or 0) > 1 for speed in speeds)} of {len(table)} cases,
although only blockscale's time includes the sort by expert.

![Time over the roofline, for blockscale and its peers](docs/{moe.plot_name(results)})

- With [FP8 activations](docs/quantized-activations.md#fp8) (W4A8), gpt-oss's prefill is \
{_mean(moe.speedup(FP4_PEERS, row) for row in fp8):.1f}× as fast as those peers' W4A16.
  NVFP4 takes them too, at the cost of one more rounding, and a large GEMM is then {nvfp4_gain:.1f}× as fast.
- Dense GEMMs on FP4 weights run at {_speeds(gemv, "cublas_bf16")} the speed of cuBLAS BF16 for up to 16 rows
  at 8192², and at {_speeds(square, "cublas_bf16")} on large squares."""


def norm(results: Json) -> str:
    rows = [row for row in of_suite(results, "rmsnorm") if row["case"].startswith("train/")]
    return (
        f"On an {device_label(results['device']).upper()}, [RMSNorm with MXFP8 quantizing](docs/training.md#speed) "
        f"along rows and columns is {_speeds(rows, 'torch_compile')} as fast as `torch.compile`."
    )


def cpu(results: Json) -> str:
    rows = [row for row in of_suite(results, "moe") if row["activations"] == "int8"]
    return (
        f"On {results['threads']} threads of an {results['device'].partition(' (')[0]}, FP4 experts with 8-bit "
        f"activations are [{_speeds(rows, 'ggml')} as fast as llama.cpp's](docs/cpu.md#speed)."
    )
