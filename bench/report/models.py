"""The tables of whole models: their speed, and their accuracy."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json

PEERS = {"transformers_grouped_mm": "`grouped_mm`", "transformers_eager": "`eager`"}


def _rate_line(row: Json) -> list[str]:
    model, phase = row["case"].split("/")
    work = f"prefill of {row['size']} tokens" if phase == "prefill" else "decode of one sequence, with no CUDA graph"
    rates = [row["size"] / us * 1e6 for us in (row["us"], *(row["peers_us"][peer] for peer in PEERS))]
    return [f"{model}: {work}", str(row["rounds"]), *(f"{rate:.{int(rate < 1000)}f}" for rate in rates)]


def generation(results: Json) -> str:
    loads, steps = of_suite(results, "load"), of_suite(results, "generate")
    parts = [
        f"The {row['checkpoint_bytes'] / 1e9:.2f} GB checkpoint loads in {row['us'] / 1e6:.0f} s, "
        f"with a peak of {row['peak_allocated_bytes'] / 1e9:.2f} GB allocated."
        for row in loads
    ]
    parts.append(
        tables.table(["tokens per second", "rounds", "blockscale", *PEERS.values()], list(map(_rate_line, steps)))
    )
    return tables.captioned("\n\n".join(filter(None, parts)), provenance(results, loads + steps))


def perplexity(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, weights = row["case"].split("/")
        figures = [f"{row['bytes'] / 1e6:.0f}", f"{row['perplexity']:.2f}"]
        return [model, str(row["size"]), weights.upper(), row["activations"].upper(), *figures]

    rows = of_suite(results, "perplexity")
    header = ["model", "tokens", "weights", "activations", "MB in memory", "perplexity"]
    spans = [f"No row's MXFP4 scales span more than 2^{row['widest_row']}." for row in rows if "widest_row" in row]
    return tables.captioned(tables.table(header, list(map(line, rows))), " ".join([*spans, provenance(results, rows)]))


def divergence(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, weights = row["case"].split("/")
        figures = [f"{row['absmax_kl']:.4f}", f"{row['kl']:.4f}", f"{row['kl'] / row['absmax_kl'] - 1:+.0%}"]
        return [model, str(row["size"]), weights.upper(), *figures]

    rows = of_suite(results, "divergence")
    header = ["model", "tokens", "weights", "KL divergence", "with `search_scales`", "change"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))
