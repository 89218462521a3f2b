"""Times Blackwell's kernels on Hopper, with stand-ins for their MMAs. docs/internals/blackwell.md has the method."""

import argparse
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import recording
from bench.results import Json

BACK_ENDS = (100, 120)
# With so few, Hopper's L2 gives each SM all that its port takes, which is about 59 bytes a cycle.
SMS_OF_LARGE_PRODUCTS = 32
# As the tool reads them: the operation, the weights or the model, the activations, and the sizes.
LARGE = (
    "matmul nvfp4 nvfp4 8192 8192 8192",
    "matmul mxfp8 mxfp8 8192 8192 8192",
    "gemm nvfp4 nvfp4 8192 8192 8192",
    "gemm mxfp4 mxfp8 8192 8192 8192",
    "gemm nvfp4 as-given 8192 8192 8192",
    "moe gpt-oss-20b mxfp8 8192",
    "moe gpt-oss-20b as-given 8192",
)
DECODING = (
    "moe mixtral-8x7b nvfp4 16",
    "moe qwen3-30b nvfp4 32",
    "moe gpt-oss-120b mxfp8 16",
    "moe mixtral-8x7b as-given 16",
    "moe gpt-oss-120b as-given 16",
)


def rows_of(printed: str, sm: int, limit: str) -> Iterator[Json]:
    """`limit` is what should bound these cases: `mma` or `dram`."""
    for line in map(json.loads, printed.splitlines()):
        row = {"suite": "stand_ins", "case": line["case"], "size": sm, "kernel": line["kernel"], "sms": line["sms"]}
        yield row | {"cycles": round(line["cycles"]), "limit": limit, "share": round(line[f"{limit}_share"], 3)}


def measured_rows(tool: Path) -> Iterator[Json]:
    def run(cases: Sequence[str], *flags: str) -> str:
        return subprocess.check_output([tool, *flags], input="\n".join(cases), text=True)

    for sm in BACK_ENDS:
        yield from rows_of(run(LARGE, f"--sm={sm}", f"--sms={SMS_OF_LARGE_PRODUCTS}"), sm, "mma")
        yield from rows_of(run(DECODING, f"--sm={sm}"), sm, "dram")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stand_ins", description=__doc__)
    built = Path("build/bin/blockscale_stand_ins")
    parser.add_argument("--tool", type=Path, default=built, help="default: %(default)s")
    recording.add_flags(parser)
    options = parser.parse_args()
    recording.record(measured_rows(options.tool), "cuda", options, replacing=["stand_ins"])


if __name__ == "__main__":
    main()
