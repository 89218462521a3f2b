"""The tables of what `blockscale bench` times, and of the time for which a call keeps the host."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json


def portable(results: Json) -> str:
    def line(row: Json) -> list[str]:
        others = (row["floor_us"], row["peers_us"].get("tuned"))
        ratios = [tables.quotient(row["us"], us) for us in others]
        gain = tables.quotient(row["peers_us"].get("without_few"), row["us"])
        return [f"`{row['case']}`", str(row["size"]), tables.time(row["us"]), *ratios, gain]

    rows = sorted(of_suite(results, "portable"), key=lambda row: ("/" in row["case"], row["case"], row["size"]))
    header = ["model, or `FORMAT/NxK`", "rows", "µs", "time over the floor", "over the GPU's own kernel"]
    header.append("`few`'s speed over the next portable kernel")
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def expert_kinds(results: Json) -> str:
    def line(row: Json) -> list[str]:
        ratios = [tables.quotient(row["us"], us) for us in (row["floor_us"], row["peers_us"]["swiglu"])]
        return [f"`{row['case']}`", str(row["size"]), tables.time(row["us"]), *ratios]

    rows = of_suite(results, "expert_kinds")
    header = ["model", "tokens", "µs", "time over the floor", "over a SwiGLU layer"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def float_scales(results: Json) -> str:
    def line(row: Json) -> list[str]:
        ratios = [tables.quotient(row["us"], us) for us in (row["floor_us"], row["peers_us"].get("cublas_bf16"))]
        return [f"{row['size']}x{row['case'].split('/')[1]}", tables.time(row["us"]), *ratios, f"`{row['kernel']}`"]

    rows = of_suite(results, "float_scales")
    header = ["MxNxK", "µs", "time over the floor", "over cuBLAS BF16", "kernel"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def odd_scales(results: Json) -> str:
    def line(row: Json) -> list[str]:
        ratio = tables.quotient(row["us"], row["peers_us"]["ordinary"])
        return [f"`{row['case']}`", row["activations"].upper(), str(row["size"]), tables.time(row["us"]), ratio]

    rows = of_suite(results, "odd_scales")
    header = ["model", "activations", "tokens", "µs", "over a layer without it"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def selection(results: Json) -> str:
    rows = of_suite(results, "selection")
    lines = [[row["case"], str(row["size"]), f"{row['mean']:.3f}", f"{row['worst']:.2f}"] for row in rows]
    header = ["problems", "how many", "the choice's time over the best: mean", "worst"]
    return tables.captioned(tables.table(header, lines), provenance(results, rows))


def calibration(results: Json) -> str:
    def line(row: Json) -> list[str]:
        figures = ((f"{one['mean']:.3f}", f"{one['worst']:.2f}") for one in (row["before"], row["after"]))
        return [row["case"], *(figure for pair in figures for figure in pair)]

    rows = of_suite(results, "calibration")
    header = ["SMs taken to be faster, and DRAM and launches slower, by"]
    header += ["the choice's time over the best, before: mean", "worst", "after: mean", "worst"]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def stand_ins(results: Json) -> str:
    def cell(row: Json) -> str:
        schedule = row["kernel"].removesuffix("_gather4").rpartition("_")[2]
        return f"{row['share']:.0%} in `{schedule}`"

    rows = of_suite(results, "stand_ins")
    cells = {(row["case"], row["size"]): cell(row) for row in rows}
    limits = {row["case"]: row["limit"].upper() for row in rows}
    lines = [
        [f"`{case}`", limit, *(cells.get((case, sm), tables.MISSING) for sm in (100, 120))]
        for case, limit in limits.items()
    ]
    header = ["operation, weights, activations, sizes", "share of", "`sm100`", "`sm120`"]
    return tables.captioned(tables.table(header, lines), provenance(results, rows))


def host_time(results: Json) -> str:
    rows = of_suite(results, "host_c", "host_python")
    lines = [[f"`{row['case']}`", str(row["size"] or "not recorded"), f"{row['us']:g}"] for row in rows]
    return tables.captioned(tables.table(["call", "rows", "µs"], lines), provenance(results, rows))
