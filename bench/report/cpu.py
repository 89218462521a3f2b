"""The tables of the MoE layer on a CPU."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json

TITLES = {"int8": "8-bit activations (W4A8)", "bf16": "BF16 activations (W4A16)"}
HEADER = ("layer", "tokens", "ms", "over the floor", "error", "ggml, ms", "speed-up", "PyTorch, ms", "speed-up")


def _line(row: Json) -> list[str]:
    cells = [row["case"], str(row["size"]), f"{row['us'] / 1e3:.4g}", tables.quotient(row["us"], row["floor_us"])]
    cells.append(tables.error(row["rel_error"]))
    for peer in ("ggml", "torch"):
        us = row["peers_us"][peer]
        cells += [f"{us / 1e3:.4g}", tables.quotient(us, row["us"])]
    return cells


def markdown(results: Json) -> str:
    rows = sorted(of_suite(results, "moe"), key=lambda row: (row["case"], row["size"]))
    if not rows:
        return ""
    parts = []
    for activations, title in TITLES.items():
        parts += [
            f"**{title}**",
            tables.table(HEADER, [_line(row) for row in rows if row["activations"] == activations]),
        ]
    versions = results["versions"]
    setting = (
        f"All use {results['threads']} threads. The peers are ggml {versions['ggml']} and PyTorch {versions['torch']}."
    )
    return tables.captioned("\n\n".join(parts), f"{provenance(results, rows)}\n{setting}")
