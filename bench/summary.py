"""Markdown tables and geometric means of the MoE rows of a results file."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from bench.cases import MODELS, TABLE_MODELS, TABLE_TOKENS
from bench.contenders import FP4_PEERS, NAMES, OURS
from bench.results import Json

LABELS = dict(zip(NAMES, ("blockscale", "triton_kernels", "Humming", "BF16 _grouped_mm"), strict=True))
MISSING = "n/a"

Ratio = Callable[[Json], float | None]


def rows_by_case(results: Json) -> dict[str, list[Json]]:
    rows = [row for row in results.get("rows", []) if row["suite"] == "moe" and row["activations"] == "bf16"]
    place = {name: index for index, name in enumerate(MODELS)}
    cases: dict[str, list[Json]] = {}
    for row in sorted(rows, key=lambda row: (place.get(row["case"], len(place)), row["case"], row["size"])):
        cases.setdefault(row["case"], []).append(row)
    return cases


def times_us(row: Json) -> dict[str, float]:
    return {name: us for name, us in ({OURS: row["us"]} | row["peers_us"]).items() if us is not None}


def over_floor(name: str, row: Json) -> float | None:
    times = times_us(row)
    return times[name] / row["floor_us"] if name in times else None


def speedup(peers: Sequence[str], row: Json) -> float | None:
    """Our speed over the fastest of these peers. Unknown unless all were measured: the missing one might be it."""
    times = times_us(row)
    if any(name not in times for name in (OURS, *peers)):
        return None
    return min(times[name] for name in peers) / times[OURS]


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _time(us: float | None) -> str:
    return MISSING if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"


def _mean(ratio: Ratio, rows: Sequence[Json]) -> str:
    values = [value for value in map(ratio, rows) if value is not None]
    if not values:
        return MISSING
    mean = _ratio(statistics.geometric_mean(values))
    return mean if len(values) == len(rows) else f"{mean} ({len(values)} cells)"


def _means(cases: Mapping[str, Sequence[Json]]) -> str:
    groups: dict[str, list[Json]] = {}
    for case, rows in cases.items():
        for row in rows:
            in_table = case in TABLE_MODELS and row["size"] in TABLE_TOKENS
            groups.setdefault("MoE table" if in_table else "other shapes", []).append(row)
    ratios: dict[str, Ratio] = {"speed over the faster FP4 peer": partial(speedup, FP4_PEERS)}
    ratios |= {f"speed over {LABELS[name]}": partial(speedup, [name]) for name in NAMES if name != OURS}
    ratios |= {f"{LABELS[name]}: time over the floor": partial(over_floor, name) for name in NAMES}
    header = ["geometric mean", *(f"{title}, {len(rows)} cells" for title, rows in groups.items())]
    return _table(
        header, [[title, *(_mean(ratio, rows) for rows in groups.values())] for title, ratio in ratios.items()]
    )


def _case(case: str, rows: Sequence[Json]) -> str:
    lines = [["floor", *(_time(row["floor_us"]) for row in rows)]]
    lines += [[label, *(_time(times_us(row).get(name)) for row in rows)] for name, label in LABELS.items()]
    lines.append(["our time over the floor", *(_ratio(over_floor(OURS, row)) for row in rows)])
    lines.append(["our speed over the faster FP4 peer", *(_ratio(speedup(FP4_PEERS, row)) for row in rows)])
    return _table([f"{case}: µs at these tokens", *(str(row["size"]) for row in rows)], lines)


def _notes(results: Json, rows: Sequence[Json]) -> str:
    covers = results.get("method", {}).get("covers", {})
    notes = [f"- **{label}.** {covers[name]}" for name, label in LABELS.items() if name in covers]
    gaps = sorted({gap for row in rows for gap in row.get("not_measured", {}).items()})
    return "\n".join(notes + [f"- {LABELS.get(name, name)} was not measured in places: {why}" for name, why in gaps])


def markdown(results: Json, plot_link: str) -> str:
    cases = rows_by_case(results)
    rows = [row for rows in cases.values() for row in rows]
    commits = ", ".join(sorted({row.get("commit") or results["commit"] for row in rows}))
    versions = "".join(f"; {name} {version}" for name, version in results.get("versions", {}).items())
    parts = [
        f"{results['device']}; commit {commits}{versions}.",
        f"![Time over the floor, for blockscale and each peer]({plot_link})",
        _means(cases),
        *(_case(case, rows) for case, rows in cases.items()),
        _notes(results, rows),
    ]
    return "\n\n".join(filter(None, parts))
