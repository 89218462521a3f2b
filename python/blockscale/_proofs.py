"""Has the command test a GPU's kernels that have never run on hardware, in a process of its own."""

import functools
import importlib.metadata
import os
import subprocess
import warnings

import torch

_FIRST_UNPROVEN_MAJOR = 10


def _command() -> str:
    files = importlib.metadata.files("blockscale") or []
    return next((str(file.locate()) for file in files if file.parts[-2:] == ("bin", "blockscale")), "blockscale")


def _run(command: list[str]) -> None:
    """It returns at once if there is a record, and tells of failures itself."""
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


@functools.cache
def _prove(index: int) -> None:
    trusted = os.environ.get("BLOCKSCALE_UNPROVEN_KERNELS") == "1"
    if trusted or torch.cuda.get_device_capability(index)[0] < _FIRST_UNPROVEN_MAJOR:
        return
    try:
        _run([_command(), "doctor", f"--prove=cuda:{index}"])
    except (OSError, importlib.metadata.PackageNotFoundError) as error:
        warnings.warn(f"blockscale's command did not start, so the portable kernels will run: {error}", stacklevel=2)


def prove_once(index: int) -> None:
    """Call it before the library first chooses a kernel on that GPU."""
    _prove(index)


# A compiler then calls it while it traces. Its own decorator would import the compiler, which takes seconds.
prove_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
