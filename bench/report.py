"""Writes the MoE and GEMM tables and the plot of a results file into the performance page."""

import argparse
import os
import sys
from pathlib import Path

from bench import plot, summary
from bench.results import read_json, replace_between, write_text

ROOT = Path(__file__).resolve().parent.parent
BEGIN, END = "<!-- moe-results:begin -->", "<!-- moe-results:end -->"


def update(results_path: Path, page_path: Path, plot_path: Path) -> None:
    results, page = read_json(results_path), page_path.read_text()
    cases = summary.rows_by_case(results)
    if not cases:
        raise ValueError(f"{results_path} is missing or has no rows of the MoE table")
    text = summary.markdown(results, plot_link=os.path.relpath(plot_path, page_path.parent))
    page = replace_between(page, BEGIN, END, text, page_path)
    plot.draw(cases, results["device"], plot_path)
    write_text(page_path, page)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "bench/results/h100.json", metavar="FILE")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md", metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=".svg or .png; default: moe-DEVICE.svg by the page")
    options = parser.parse_args()
    try:
        update(options.results, options.page, options.plot or options.page.with_name(f"moe-{options.results.stem}.svg"))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
