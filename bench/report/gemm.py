"""The Markdown table of the GEMM rows of a results file."""

from bench.gemm.cases import DENSE_PEER, GEMMS, GROUPED_PEER, SWEEP, Gemm, parse
from bench.report import tables
from bench.report.rows import of_suite
from bench.results import Json

_PLACE = {gemm: place for place, gemm in enumerate(GEMMS.values())}


def cell_of(row: Json) -> Gemm:
    return parse(f"{row['case']}@{row['size']}{':fp8' if row['activations'] == 'fp8' else ''}")


def rows_outside_sweep(results: Json) -> list[Json]:
    """A few cells belong to both."""
    return [row for row in of_suite(results, "gemm") if cell_of(row) in _PLACE or cell_of(row) not in SWEEP]


def _line(row: Json) -> list[str]:
    format, shape = row["case"].split("/")
    *groups, n, k = shape.split("x")
    us, peer_us = row["us"], row["peers_us"].get(GROUPED_PEER if groups else DENSE_PEER)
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
    rows = sorted(rows_outside_sweep(results), key=lambda row: _PLACE.get(cell_of(row), len(_PLACE)))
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
