"""Picks rows from a results file, and says where they came from."""

from collections.abc import Sequence

from bench.results import Json


def of_suite(results: Json, *suites: str) -> list[Json]:
    return [row for row in results.get("rows", []) if row["suite"] in suites]


def provenance(results: Json, rows: Sequence[Json]) -> str:
    """The device and the commits. A row that does not know the commit that it measured has the one that recorded it."""
    devices = sorted({device for row in rows if (device := row.get("device", results.get("device")))})
    recorded = sorted({row["recorded_in"] for row in rows if "recorded_in" in row})
    measured = sorted(
        {row.get("commit") or results.get("commit", "unknown") for row in rows if "recorded_in" not in row}
    )
    parts = [
        f"{label} {', '.join(values)}"
        for label, values in (("on", devices), ("at commit", measured), ("and recorded in commit", recorded))
        if values
    ]
    return f"Measured {' '.join(parts)}."
