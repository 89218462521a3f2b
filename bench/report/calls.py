"""The tables of the portable kernels, and of the time for which a call keeps the host."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json


def portable(results: Json) -> str:
    def line(row: Json) -> list[str]:
        others = (row["floor_us"], row["peers_us"].get("tuned"), row["peers_us"].get("cublas_bf16"))
        ratios = [tables.quotient(row["us"], us) for us in others]
        return [f"`{row['case']}`", str(row["size"]), tables.time(row["us"]), *ratios]

    rows = of_suite(results, "portable")
    header = [
        "model, or `FORMAT/NxK`",
        "rows",
        "µs",
        "time over the floor",
        "over the GPU's own kernel",
        "over cuBLAS BF16",
    ]
    return tables.captioned(tables.table(header, list(map(line, rows))), provenance(results, rows))


def host_time(results: Json) -> str:
    rows = of_suite(results, "host_c", "host_python")
    lines = [[f"`{row['case']}`", str(row["size"] or "not recorded"), f"{row['us']:g}"] for row in rows]
    return tables.captioned(tables.table(["call", "rows", "µs"], lines), provenance(results, rows))
