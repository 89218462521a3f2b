"""The tables of whole models: their speed, and their accuracy."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json


def _by_case(results: Json, suite: str) -> dict[str, Json]:
    return {row["case"]: row for row in of_suite(results, suite)}


def generation(results: Json) -> str:
    packs, steps = _by_case(results, "pack"), _by_case(results, "generate")

    def line(load: Json) -> list[str]:
        model = load["case"]
        pack, decode, prefill = packs[model], steps[f"{model}/decode"], steps[f"{model}/prefill"]
        return [
            model,
            f"{1e6 / decode['us']:.0f}",
            f"{1e6 / decode['peers_us']['eager']:.0f}",
            f"{decode['first_call_us'] / 1e6:.1f}",
            f"{prefill['size'] / prefill['us'] * 1e6:.0f}",
            f"{load['us'] / 1e6:.1f}",
            f"{load['checkpoint_bytes'] / 1e9:.1f}, {load['peak_allocated_bytes'] / 1e9:.1f}",
            f"{pack['bytes'] / pack['us'] / 1e3:.1f}",
        ]

    header = ["model", "decode, tokens/s", "without the graph", "first call, s", "prefill, tokens/s", "load, s"]
    header += ["GB in the files, and at the peak", "`set_weights`, GB/s"]
    return tables.captioned(
        tables.table(header, list(map(line, of_suite(results, "load")))),
        provenance(results, of_suite(results, "load", "pack", "generate")),
    )


def serving(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, phase = row["case"].split("/")
        work = {"load": "load", "prefill": f"prefill of {row.get('size')}", "decode": f"decode {row.get('size')}"}
        ours, theirs = row["us"], row["peers_us"]["vllm"]
        times = [tables.ratio(ours / 1e3), tables.ratio(theirs / 1e3), tables.quotient(theirs, ours)]
        on_gpu = tables.quotient(row.get("peers_gpu_us", {}).get("vllm"), row.get("gpu_us"))
        return [f"{model}: {work[phase]}", row.get("activations", "").upper(), *times, on_gpu]

    rows = sorted(of_suite(results, "serve"), key=lambda row: (row["case"], row.get("size"), row.get("activations")))
    header = ["work", "activations", "blockscale, ms", "vLLM's default, ms", "speed-up", "in GPU time"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def perplexity(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, weights = row["case"].split("/")
        figures = [f"{row['bytes'] / 1e6:.0f}", f"{row['perplexity']:.2f}"]
        return [model, str(row["size"]), weights.upper(), row["activations"].upper(), *figures]

    rows = of_suite(results, "perplexity")
    header = ["model", "tokens", "weights", "activations", "MB in memory", "perplexity"]
    spans = [f"No row's MXFP4 scales span more than 2^{row['widest_row']}." for row in rows if "widest_row" in row]
    return tables.captioned(tables.table(header, list(map(line, rows))), " ".join([*spans, provenance(results, rows)]))


def eight_bits(results: Json) -> str:
    def line(row: Json) -> list[str]:
        modes = [f"{row[key]:.4f}, {row[key] / row['kl'] - 1:+.0%}" for key in ("fp8_kl", "int8_kl")]
        return [row["case"], str(row["size"]), f"{row['outlier']:,}", f"{row['kl']:.4f}", *modes]

    rows = of_suite(results, "eight_bits")
    header = ["model", "tokens", "largest activation over the mean", "NVFP4", "with `fp8`", "with `int8`"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def divergence(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, weights = row["case"].split("/")
        figures = [f"{row['absmax_kl']:.4f}", f"{row['kl']:.4f}", f"{row['kl'] / row['absmax_kl'] - 1:+.0%}"]
        return [model, str(row["size"]), weights.upper(), *figures]

    rows = of_suite(results, "divergence")
    header = ["model", "tokens", "weights", "KL divergence", "with `search_scales`", "change"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))
