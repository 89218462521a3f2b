"""The Markdown table of the GEMM rows of a results file."""

from bench.gemm.cases import GEMMS
from bench.report import tables
from bench.report.rows import of_suite
from bench.results import Json

_PLACE = {(gemm.case, gemm.m, gemm.activations): place for place, gemm in enumerate(GEMMS.values())}


def _line(row: Json) -> list[str]:
    format, shape = row["case"].split("/")
    *groups, n, k = shape.split("x")
    us, peer_us = row["us"], next(iter(row["peers_us"].values()), None)
    return [
        f"{format.upper()}, {row['activations'].upper()}",
        "".join(f"{count} groups of " for count in groups) + f"{row['size']}x{n}x{k}",
        *map(tables.time, (row["floor_us"], us, peer_us)),
        tables.quotient(us, row["floor_us"]),
        tables.quotient(peer_us, us),
        tables.error(row.get("rel_error")),
        f"`{row['kernel']}`" if row["kernel"] else tables.MISSING,
    ]


def markdown(results: Json) -> str:
    rows = of_suite(results, "gemm")
    rows.sort(key=lambda row: _PLACE.get((row["case"], row["size"], row["activations"]), len(_PLACE)))
    header = [
        "µs: weights, activations",
        "MxNxK",
        "roofline",
        "blockscale",
        "BF16",
        "over the roofline",
        "speed over BF16",
    ]
    return tables.table([*header, "error", "kernel"], list(map(_line, rows)))
