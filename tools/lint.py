"""Checks the C++ and CUDA sources with clang-format, and with clang-tidy those that a build folder compiles."""

import argparse
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_FORMAT = os.environ.get("CLANG_FORMAT", "clang-format-22")
CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy-22")
SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
INTRINSICS = ["-include", str(ROOT / "tools/nvcc_intrinsics.cuh")]


def all_sources() -> list[Path]:
    folders = (
        ROOT / name for name in ("examples", "include", "python", "src", "tests", "tools/fit", "tools/stand_ins")
    )
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)


@functools.cache
def gcc_headers() -> str:
    """Where omp.h is. Clang's own comes in a package that removes every other release's."""
    return subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()


def clang_flags(source: Path, command: str) -> list[str]:
    """The include paths and macros of a g++ or nvcc command, and what clang needs beside them."""
    words = shlex.split(re.sub(r"-isystem[ =]", "-isystem", command))
    flags = ["-std=c++20", "-w", *(word for word in words if word.startswith(("-I", "-D", "-isystem")))]
    if source.suffix != ".cu":
        return [*flags, f"-idirafter{gcc_headers()}"]
    toolkit = Path(next(word for word in words if word.endswith("nvcc"))).resolve().parent.parent
    cuda = ["-x", "cuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"]
    return [*cuda, f"-isystem{toolkit}/include/cccl", *INTRINSICS, *flags]


def tidy(source: Path, command: str) -> bool:
    arguments = [CLANG_TIDY, "--quiet", str(source), "--", *clang_flags(source, command)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="by default, all")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured build folder")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    sources = [path.resolve() for path in options.files] or all_sources()

    formatted = subprocess.run([CLANG_FORMAT, "--dry-run", "--Werror", *sources], check=False).returncode == 0
    entries = json.loads((options.build / "compile_commands.json").read_text())
    # The first of a file's commands, so that a kernel is read with its own headers and not its shadow's.
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in reversed(entries)}
    compiled = [source for source in sources if source in commands]
    with ThreadPoolExecutor(options.jobs) as pool:
        faulty = list(pool.map(lambda source: tidy(source, commands[source]), compiled)).count(False)
    print(f"clang-tidy found faults in {faulty} of {len(compiled)} files")
    return 0 if formatted and faulty == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
