"""The two sweeps in brief: means by range of sizes, the worst cells, and the cells in which a peer is ahead."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from bench.cases import SWEEP_MODELS
from bench.contenders import OURS, OURS_PORTABLE, PACKED_PEERS
from bench.gemm import cases as gemm_cases
from bench.gemm.cases import DENSE_PEER, SWEEP_SHAPES
from bench.report import gemm, moe, tables
from bench.report.rows import of_suite, provenance
from bench.results import Json

NOT_MEASURED = "This sweep has not been run on this card."
LARGE_WEIGHTS = 16_000_000  # The size from which a dense layer is held to cuBLAS BF16's speed.
DENSE_RANGES = {"M up to 16": (1, 16), "M = 32 to 256": (32, 256), "M from 512": (512, math.inf)}
MOE_RANGES = {"up to 16 tokens": (1, 16), "64 and 256": (64, 256), "from 1024": (1024, math.inf), "all": (1, math.inf)}


@dataclass(frozen=True)
class _Cell:
    shape: str
    size: int
    floor_us: float
    us: Mapping[str, float]  # by contender
    is_large: bool = False


Ratio = Callable[[_Cell], float | None]
Statistic = Callable[[Sequence[_Cell]], str]


def _cell(shape: str, size: int, times: Json, is_large: bool = False) -> _Cell:
    portable = {OURS_PORTABLE: times["portable"]["us"]} if "portable" in times else {}
    return _Cell(shape, size, times["floor_us"], moe.times_us(times) | portable, is_large)


def _over_roofline(cell: _Cell) -> float | None:
    return cell.us[OURS] / cell.floor_us if OURS in cell.us else None


def _speed(peers: Sequence[str], cell: _Cell, ours: str = OURS) -> float | None:
    """Over the fastest of these peers that has a time."""
    times = [cell.us[name] for name in peers if name in cell.us]
    return min(times) / cell.us[ours] if times and ours in cell.us else None


def _known(ratio: Ratio, cells: Sequence[_Cell]) -> list[tuple[float, _Cell]]:
    return [(value, cell) for cell in cells if (value := ratio(cell)) is not None]


def _mean(ratio: Ratio, cells: Sequence[_Cell]) -> str:
    values = [value for value, _ in _known(ratio, cells)]
    if not values:
        return tables.MISSING
    mean = tables.ratio(statistics.geometric_mean(values))
    return mean if len(values) == len(cells) else f"{mean} ({len(values)} cells)"


def _worst(ratio: Ratio, cells: Sequence[_Cell], sign: int = 1) -> str:
    """The least, or with a sign of -1 the greatest."""
    if not (known := _known(ratio, cells)):
        return tables.MISSING
    value, cell = min(known, key=lambda pair: sign * pair[0])
    return f"{tables.ratio(value)} ({cell.shape} at {cell.size})"


def _count_behind(ratio: Ratio, cells: Sequence[_Cell]) -> str:
    known = _known(ratio, cells)
    return f"{sum(value < 1 for value, _ in known)} of {len(known)}" if known else tables.MISSING


def _usual_lines(peers: Sequence[str], packed_peers: Sequence[str]) -> dict[str, Statistic]:
    over_packed = partial(_speed, packed_peers)
    return {
        "cells": lambda cells: str(len(cells)),
        "time over the roofline": partial(_mean, _over_roofline),
        "the same, at worst": partial(_worst, _over_roofline, sign=-1),
        **{f"speed over {moe.ALL_LABELS[name]}": partial(_mean, partial(_speed, [name])) for name in peers},
        "speed over the fastest peer on packed weights": partial(_mean, over_packed),
        "that speed at worst": partial(_worst, over_packed),
        "cells in which a peer is ahead": partial(_count_behind, partial(_speed, peers)),
    }


def _summary(
    title: str, cells: Sequence[_Cell], ranges: Mapping[str, tuple[float, float]], lines: Mapping[str, Statistic]
) -> str:
    """A line that nothing was measured for is left out."""
    groups = [[cell for cell in cells if low <= cell.size <= high] for low, high in ranges.values()]
    filled = [[label, *map(statistic, groups)] for label, statistic in lines.items()]
    return tables.table([title, *ranges], [line for line in filled if cells and set(line[1:]) != {tables.MISSING}])


def _losses(cells: Sequence[_Cell], ratios: Mapping[str, Ratio], sizes: str) -> str:
    """A line for each shape that has any."""
    losses: dict[str, dict[str, list[str]]] = {}
    for cell in cells:
        for label, ratio in ratios.items():
            if (speed := ratio(cell)) is not None and speed < 1:
                # Rounded down, so that no loss reads as a tie.
                shown = f"{cell.size} ({tables.ratio(math.floor(100 * speed + 1e-9) / 100)})"
                losses.setdefault(cell.shape, {}).setdefault(label, []).append(shown)
    labels = [label for label in ratios if any(label in by_peer for by_peer in losses.values())]
    lines = [[shape, *(", ".join(by_peer.get(label, [])) for label in labels)] for shape, by_peer in losses.items()]
    table = tables.table([f"a peer is ahead at these {sizes} (our speed over its)", *labels], lines)
    return table or "No peer that was measured is ahead in any cell."


def _gaps(rows: Sequence[Json]) -> str:
    whys: dict[str, list[str]] = {}
    for row in rows:
        for name, why in row.get("not_measured", {}).items():
            whys.setdefault(name, []).append(why)
    return "\n".join(
        f"- {moe.ALL_LABELS.get(name, name)} has no time in {len(found)} of {len(rows)} cells: {statistics.mode(found)}"
        for name, found in whys.items()
    )


def _speeds_over(peers: Sequence[str]) -> dict[str, Ratio]:
    return {moe.ALL_LABELS[name]: partial(_speed, [name]) for name in peers}


def dense(results: Json) -> str:
    by_cell = {gemm.cell_of(row): row for row in of_suite(results, "gemm")}
    found = [(one, name, by_cell[one]) for one, name in gemm_cases.SWEEP.items() if one in by_cell]
    if not found:
        return NOT_MEASURED
    large = {name for name, (n, k) in SWEEP_SHAPES.items() if n * k >= LARGE_WEIGHTS}
    cells = [_cell(name, one.m, row, name in large) for one, name, row in found]
    after = [
        _cell(name, one.m, row["after_kernel"], name in large) for one, name, row in found if "after_kernel" in row
    ]
    peers, portable = (DENSE_PEER, *gemm_cases.PACKED_PEERS), partial(_speed, ["marlin"], ours=OURS_PORTABLE)
    lines = _usual_lines(peers, gemm_cases.PACKED_PEERS) | {
        "least speed over cuBLAS BF16, from 16 million weights": partial(
            _worst, lambda cell: _speed([DENSE_PEER], cell) if cell.is_large else None
        ),
        "the portable kernels' speed over Marlin": partial(_mean, portable),
        "theirs at worst": partial(_worst, portable),
    }
    rows = [row for _, _, row in found]
    parts = [
        f"{provenance(results, rows)} Means are geometric.",
        _summary("back to back", cells, DENSE_RANGES, lines),
        _summary("after an ordinary kernel", after, DENSE_RANGES, lines),
        _losses(cells, _speeds_over(peers) | {"Marlin, of the portable kernels": portable}, "M, back to back"),
        _gaps(rows),
    ]
    return "\n\n".join(filter(None, parts))


def layers(results: Json) -> str:
    rows = list(filter(moe.in_sweep, of_suite(results, "moe")))
    if not rows:
        return NOT_MEASURED
    rows.sort(key=lambda row: (SWEEP_MODELS.index(row["case"]), row["size"]))
    cells = [_cell(row["case"], row["size"], row) for row in rows]
    title = f"{len({cell.shape for cell in cells})} models"
    parts = [
        f"{provenance(results, rows)} Means are geometric.",
        _summary(title, cells, MOE_RANGES, _usual_lines(PACKED_PEERS, PACKED_PEERS)),
        _losses(cells, _speeds_over(PACKED_PEERS), "tokens"),
        _gaps(rows),
    ]
    return "\n\n".join(filter(None, parts))
