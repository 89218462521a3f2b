"""The tables of MoE layers and GEMMs on a GPU. Their rows' `floor_us` is the cuBLAS roofline."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from bench.cases import SWEEP_MODELS, TABLE_MODELS, TABLE_TOKENS
from bench.contenders import FP4_PEERS, FP8_PEER, NAMES, OURS, OURS_INVARIANT, OURS_PORTABLE
from bench.gemm.cases import DENSE_PEER
from bench.report import gemm, tables
from bench.report.rows import of_suite, provenance
from bench.results import Json, device_label

LABELS = dict(zip(NAMES, ("blockscale", "triton_kernels", "Humming", "Marlin", "BF16 _grouped_mm"), strict=True))
ALL_LABELS = LABELS | {FP8_PEER: "Humming in FP8", OURS_INVARIANT: "The batch-invariant mode"}
ALL_LABELS |= {DENSE_PEER: "cuBLAS BF16", OURS_PORTABLE: "The portable back end"}

Ratio = Callable[[Json], float | None]


def in_sweep(row: Json) -> bool:
    return row["case"] in SWEEP_MODELS and row["size"] in TABLE_TOKENS and row["activations"] == "bf16"


def _moe_rows(results: Json) -> list[Json]:
    place = {name: index for index, name in enumerate(TABLE_MODELS)}

    def order(row: Json) -> tuple[int, str, str, int]:
        return place.get(row["case"].partition("/")[0], len(place)), row["case"], row["activations"], row["size"]

    return sorted((row for row in of_suite(results, "moe") if not in_sweep(row)), key=order)


def _in_table(row: Json) -> bool:
    return row["case"] in TABLE_MODELS and row["size"] in TABLE_TOKENS and row["activations"] == "bf16"


def rows_by_case(results: Json) -> dict[str, list[Json]]:
    """The rows of the MoE table."""
    cases: dict[str, list[Json]] = {}
    for row in filter(_in_table, _moe_rows(results)):
        cases.setdefault(row["case"], []).append(row)
    return cases


def times_us(row: Json) -> dict[str, float]:
    return {name: us for name, us in ({OURS: row["us"]} | row["peers_us"]).items() if us is not None}


def over_roofline(name: str, row: Json) -> float | None:
    times = times_us(row)
    return times[name] / row["floor_us"] if name in times else None


def speedup(peers: Sequence[str], row: Json) -> float | None:
    """Our speed over the fastest of these peers. Unknown unless all were measured: the missing one might be it."""
    times = times_us(row)
    if any(name not in times for name in (OURS, *peers)):
        return None
    return min(times[name] for name in peers) / times[OURS]


def _fp4_peers(rows: Sequence[Json]) -> tuple[str, ...]:
    """Marlin is among them only if it has a time."""
    return (*FP4_PEERS, "marlin") if any("marlin" in row["peers_us"] for row in rows) else FP4_PEERS


def _over_fp4_peers(row: Json) -> float | None:
    return speedup(_fp4_peers([row]), row)


def _names(rows: Sequence[Json]) -> list[str]:
    """Two of the peers are shown only if they have a time."""
    optional = "marlin", "grouped_mm_bf16"
    return [name for name in NAMES if name not in optional or any(name in row["peers_us"] for row in rows)]


def _mean(ratio: Ratio, rows: Sequence[Json]) -> str:
    values = [value for value in map(ratio, rows) if value is not None]
    if not values:
        return tables.MISSING
    mean = tables.ratio(statistics.geometric_mean(values))
    return mean if len(values) == len(rows) else f"{mean} ({len(values)} cells)"


def _means(bf16_rows: Sequence[Json]) -> str:
    groups: dict[str, list[Json]] = {}
    for row in sorted(bf16_rows, key=_in_table, reverse=True):
        groups.setdefault("MoE table" if _in_table(row) else "other shapes", []).append(row)
    ratios: dict[str, Ratio] = {"speed over the faster FP4 peer": _over_fp4_peers}
    ratios |= {f"speed over {LABELS[name]}": partial(speedup, [name]) for name in _names(bf16_rows) if name != OURS}
    ratios |= {f"{LABELS[name]}: time over the roofline": partial(over_roofline, name) for name in _names(bf16_rows)}
    header = ["geometric mean", *(f"{title}, {len(rows)} cells" for title, rows in groups.items())]
    return tables.table(
        header, [[title, *(_mean(ratio, rows) for rows in groups.values())] for title, ratio in ratios.items()]
    )


def _case(case: str, rows: Sequence[Json]) -> str:
    lines = [["roofline", *(tables.time(row["floor_us"]) for row in rows)]]
    lines += [[LABELS[name], *(tables.time(times_us(row).get(name)) for row in rows)] for name in _names(rows)]
    lines.append(["our time over the roofline", *(tables.ratio(over_roofline(OURS, row)) for row in rows)])
    lines.append(["our speed over the faster FP4 peer", *(tables.ratio(_over_fp4_peers(row)) for row in rows)])
    return tables.table([f"{case}: µs at these tokens", *(str(row["size"]) for row in rows)], lines)


def _other_shapes(rows: Sequence[Json]) -> str:
    def line(row: Json) -> list[str]:
        times = [row["floor_us"], *map(times_us(row).get, (OURS, *_fp4_peers(rows)))]
        return [row["case"], str(row["size"]), *map(tables.time, times), tables.ratio(_over_fp4_peers(row))]

    header = ["µs", "tokens", "roofline", *(LABELS[name] for name in (OURS, *_fp4_peers(rows)))]
    return tables.table([*header, "speed over the faster peer"], list(map(line, rows)))


def _fp8(rows: Sequence[Json]) -> str:
    def line(row: Json) -> list[str]:
        times = [row["floor_us"], *map(times_us(row).get, (OURS, *_fp4_peers(rows), FP8_PEER))]
        speeds = [_over_fp4_peers(row), speedup([FP8_PEER], row)]
        errors = " and ".join(map(tables.error, (row["rel_error"], row["peers_rel_error"].get(FP8_PEER))))
        return [row["case"], str(row["size"]), *map(tables.time, times), *map(tables.ratio, speeds), errors]

    header = ["µs", "tokens", "FP8 roofline", "blockscale"]
    header += [f"{LABELS[name]} in BF16" for name in _fp4_peers(rows)]
    header += [ALL_LABELS[FP8_PEER], "speed over the faster in BF16", "over Humming in FP8", "our error and its"]
    return tables.table(header, list(map(line, rows)))


def _batch_invariance(rows: Sequence[Json]) -> str:
    def line(row: Json) -> list[str]:
        case, us = row["case"] + (", FP8" if row["activations"] == "fp8" else ""), row["batch_invariant"]["us"]
        return [case, str(row["size"]), tables.time(row["us"]), tables.time(us), tables.quotient(us, row["us"])]

    header = ["µs", "tokens", "default", "batch-invariant", "time over the default"]
    return tables.table(header, [line(row) for row in rows if "batch_invariant" in row])


def _notes(results: Json, rows: Sequence[Json]) -> str:
    covers = results.get("method", {}).get("covers", {})
    notes = [f"- **{label}.** {covers[name]}" for name, label in ALL_LABELS.items() if name in covers]
    gaps = sorted({gap for row in rows for gap in row.get("not_measured", {}).items()})
    return "\n".join(
        notes + [f"- {ALL_LABELS.get(name, name)} was not measured in places: {why}" for name, why in gaps]
    )


def plot_name(results: Json) -> str:
    return f"moe-{device_label(results['device'])}.svg"


def markdown(results: Json) -> str:
    if not rows_by_case(results):
        return ""
    moe = _moe_rows(results)
    bf16, fp8 = ([row for row in moe if row["activations"] == kind] for kind in ("bf16", "fp8"))
    rows = moe + gemm.rows_outside_sweep(results)
    versions = [f"- {name} {version}" for name, version in results.get("versions", {}).items()]
    sections = {
        "Other shapes and routings": _other_shapes([row for row in bf16 if not _in_table(row)]),
        "FP8 activations": _fp8(fp8),
        "The cost of batch invariance": _batch_invariance(moe),
        "Dense and grouped GEMM": gemm.markdown(results),
        "Versions": "\n".join(versions),
    }
    parts = [
        provenance(results, rows),
        f"![Time over the roofline, for blockscale and each peer]({plot_name(results)})",
        _means(bf16),
        *(_case(case, rows) for case, rows in rows_by_case(results).items()),
        _notes(results, rows),
        *(f"### {title}\n\n{table}" for title, table in sections.items() if table),
    ]
    return "\n\n".join(filter(None, parts))
