"""Times GEMMs on FP8 weights with a float scale for each 128 x 128 tile, with `blockscale bench`, which checks each."""

import argparse
from collections.abc import Iterator, Sequence

from bench import command, recording
from bench.results import Json

ROWS_BY_SIDE = {8192: (1, 16), 4096: (4096,)}


def measured_rows(side: int, sizes: Sequence[int], flags: Sequence[str]) -> Iterator[Json]:
    shape = f"--n={side}", f"--k={side}", f"--m={','.join(map(str, sizes))}"
    timed = command.report("bench", "--operation=gemm", "--format=fp8", *shape, *flags)["rows"]
    for size in sizes:
        by_provider = {row["provider"]: row for row in timed if row["size"] == size}
        ours = by_provider.pop("blockscale")
        peers = {f"{name.lower()}_bf16": peer["us"] for name, peer in by_provider.items()}
        yield command.result_row("float_scales", f"fp8/{side}x{side}", ours, peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.float_scales", description=__doc__)
    recording.add_flags(parser)
    options = parser.parse_args()
    rows = (row for side, sizes in ROWS_BY_SIDE.items() for row in measured_rows(side, sizes, ["--device=cuda"]))
    recording.record(rows, "cuda", options)


if __name__ == "__main__":
    main()
