"""Has the command test and time the kernels of a GPU that we have not measured, in a process of its own."""

import functools
import importlib.metadata
import os
import subprocess
import warnings

import torch

from ._library import TABLES

# Code for one chip also runs on the later minor versions of its major. A major that the table lacks is tested.
_UNTESTED_MAJORS = {row["sm"] // 10 for row in TABLES["architectures"] if not row["has_first_use_test"]}


def _command() -> str:
    files = importlib.metadata.files("blockscale") or []
    return next((str(file.locate()) for file in files if file.parts[-2:] == ("bin", "blockscale")), "blockscale")


def _run(command: list[str]) -> None:
    """It returns at once if there is a record, and tells of failures itself."""
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


@functools.cache
def _test(index: int) -> None:
    trusted = os.environ.get("BLOCKSCALE_UNPROVEN_KERNELS") == "1"
    if trusted or torch.cuda.get_device_capability(index)[0] in _UNTESTED_MAJORS:
        return
    try:
        _run([_command(), "doctor", f"--prove=cuda:{index}"])
    except (OSError, importlib.metadata.PackageNotFoundError) as error:
        warnings.warn(f"blockscale's command did not start, so some kernels stay unused: {error}", stacklevel=2)


def test_at_first_use(index: int) -> None:
    """Call it before the library first chooses a kernel on that GPU."""
    _test(index)


# A compiler then calls it while it traces. Its own decorator would import the compiler, which takes seconds.
test_at_first_use._dynamo_marked_constant = True  # type: ignore[attr-defined]
