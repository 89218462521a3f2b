"""Writes the tables of the CPU's results file into docs/cpu.md."""

import sys
from pathlib import Path

from bench.results import Json, read_json, replace_between, write_text

ROOT = Path(__file__).resolve().parents[2]
RESULTS, PAGE = ROOT / "bench/results/cpu.json", ROOT / "docs/cpu.md"
BEGIN, END = "<!-- cpu-results:begin -->", "<!-- cpu-results:end -->"
TITLES = {"int8": "8-bit activations", "bf16": "BF16 activations, not quantized"}
HEADER = ("layer", "tokens", "ms", "x floor", "ggml, ms", "speed-up", "PyTorch, ms", "speed-up")


def _line(row: Json) -> list[str]:
    cells = [row["case"], str(row["size"]), f"{row['us'] / 1e3:.4g}", f"{row['us'] / row['floor_us']:.2f}"]
    for peer in ("ggml", "torch"):
        us = row["peers_us"][peer]
        cells += [f"{us / 1e3:.4g}", f"{us / row['us']:.2f}"]
    return cells


def markdown(results: Json) -> str:
    versions = results["versions"]
    parts = [
        f"{results['threads']} threads of an {results['device']}.\n"
        f"The peers are ggml {versions['ggml']} and PyTorch {versions['torch']}."
    ]
    for activations, title in TITLES.items():
        rows = [row for row in results["rows"] if row["activations"] == activations]
        rows.sort(key=lambda row: (row["case"], row["size"]))
        lines = [HEADER, ["---", *["---:"] * (len(HEADER) - 1)], *map(_line, rows)]
        parts += [f"**{title}**", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def updated(page: str, results: Json) -> str:
    return replace_between(page, BEGIN, END, markdown(results), PAGE)


def main() -> int:
    try:
        if not (results := read_json(RESULTS)):
            raise ValueError(f"{RESULTS} is missing; run python -m bench.cpu")
        write_text(PAGE, updated(PAGE.read_text(), results))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
