"""Draws each contender's time over the cuBLAS roofline."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from bench.report.moe import LABELS, times_us
from bench.results import Json

COLUMNS = 4
# Okabe and Ito's colours, which stay apart under colour blindness; the markers differ too.
STYLES = dict(
    zip(LABELS, zip(("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#999999"), "os^Dx", strict=True), strict=True)
)


def draw(cases: Mapping[str, Sequence[Json]], device: str, path: Path) -> None:
    """A panel for each case. The format follows the path's suffix."""
    columns, lines = min(len(cases), COLUMNS), math.ceil(len(cases) / COLUMNS)
    figure = Figure(figsize=(max(3.2 * columns, 6.4), 3.2 * lines + 0.6), layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    legend = {}
    for panel, (case, rows) in zip(panels, cases.items(), strict=False):
        for name, (color, marker) in STYLES.items():
            points = [(row["size"], times_us(row)[name] / row["floor_us"]) for row in rows if name in times_us(row)]
            if points:
                legend[LABELS[name]] = panel.plot(*zip(*points, strict=True), color=color, marker=marker, ms=4)[0]
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=case, xlabel="tokens", xscale="log", yscale="log")
        sizes = [row["size"] for row in rows]
        panel.set_xticks(sizes, [f"{size // 1024}k" if size % 1024 == 0 else str(size) for size in sizes])
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    for unused in panels[len(cases) :]:
        unused.set_visible(False)
    ticks = [tick for tick in (1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16) if tick <= panels[0].get_ylim()[1]]
    panels[0].set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    figure.suptitle(f"MoE layer on {device}: time over the cuBLAS roofline (lower is better)")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    with mpl.rc_context({"svg.hashsalt": "blockscale", "svg.fonttype": "none"}):  # The same results, the same bytes.
        figure.savefig(path, dpi=120, metadata={"Date": None})
