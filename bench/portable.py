"""Times the portable GPU kernels beside this GPU's own and cuBLAS, with `blockscale bench`, which checks each."""

import argparse
from collections.abc import Sequence

from bench import command, recording
from bench.results import Json

_SQUARE = ("--n=4096", "--k=4096")
# Each case has its flags, and its numbers of rows.
CASES = {
    "gpt-oss-120b": (("--operation=moe", "--model=gpt-oss-120b"), (1, 16, 64)),
    "qwen3-30b": (("--operation=moe", "--model=qwen3-30b"), (1,)),
    "qwen3.6-35b": (("--operation=moe", "--model=qwen3.6-35b"), (1,)),
    "dsv3-tp8": (("--operation=moe", "--model=dsv3-tp8"), (1,)),
    "qwen3-30b in mxfp8": (("--operation=moe", "--model=qwen3-30b", "--format=mxfp8"), (1,)),
    "nvfp4/4096x4096": (("--operation=gemm", "--format=nvfp4", *_SQUARE), (4096,)),
    "int8*nvfp4/4096x4096": (("--operation=gemm", "--format=nvfp4", "--activations=int8", *_SQUARE), (4096,)),
    "mxfp4/4096x4096": (("--operation=gemm", "--format=mxfp4", *_SQUARE), (4096,)),
    "mxfp8/4096x4096": (("--operation=gemm", "--format=mxfp8", *_SQUARE), (16, 4096)),
    "mxfp8_e5m2/4096x4096": (("--operation=gemm", "--format=mxfp8_e5m2", *_SQUARE), (16, 4096)),
    "mxfp8*mxfp8/4096x4096": (("--operation=block_scaled_gemm", "--format=mxfp8", *_SQUARE), (4096,)),
}


def measured_row(case: str, flags: Sequence[str], size: int, portable: str = "sm80_") -> Json:
    """Each side has its fastest kernel. The portable ones' names start with `portable`."""
    every_kernel = ("--kernels=*",)
    timed = [row for row in command.report("bench", *flags, f"--m={size}", *every_kernel)["rows"] if row["us"]]
    timed.sort(key=lambda row: row["us"])
    fastest: dict[str, Json] = {}
    for row in timed:
        side = "portable" if row["kernel"].startswith(portable) else "tuned"
        fastest.setdefault("cublas_bf16" if row["provider"] == "cuBLAS" else side, row)
    ours = fastest.pop("portable")
    if ours["kernel"].endswith("_few"):
        fastest["without_few"] = next(row for row in timed if row["kernel"].startswith(portable) and row is not ours)
    return command.result_row("portable", case, ours, {name: peer["us"] for name, peer in fastest.items()})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.portable", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    recording.add_flags(parser)
    options = parser.parse_args()
    rows = (
        measured_row(case, [*CASES[case][0], "--device=cuda"], size)
        for case in options.cases
        for size in CASES[case][1]
    )
    recording.record(rows, "cuda", options)


if __name__ == "__main__":
    main()
