"""The `blockscale` command."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from bench.results import Json

BUILT = Path(__file__).resolve().parents[1] / "build/bin/blockscale"


def path() -> Path:
    """The one that BLOCKSCALE_COMMAND names, or this checkout's, or the one that came with the package."""
    found = os.environ.get("BLOCKSCALE_COMMAND") or (BUILT if BUILT.exists() else shutil.which("blockscale"))
    if found is None:
        raise FileNotFoundError(f"there is no {BUILT}; run make build, or set BLOCKSCALE_COMMAND")
    return Path(found)


def report(*arguments: object, environment: Mapping[str, str] | None = None) -> Json:
    """What it prints with --json. If it fails, its own message is on standard error."""
    words = [str(word) for word in (path(), *arguments, "--json")]
    return dict(json.loads(subprocess.check_output(words, env={**os.environ, **(environment or {})})))


def device_name(device: str) -> str:
    """`device` is `cpu` or `cuda`."""
    return str(report("explain", "--operation=gemm", f"--device={device}")["device"])


def result_row(suite: str, case: str, ours: Json, peers_us: Mapping[str, float]) -> Json:
    """A row of a results file, from one that `blockscale bench` gave."""
    row = {"suite": suite, "case": case} | {key: ours[key] for key in ("size", "activations", "kernel")}
    row |= {"us": round(ours["us"], 2), "floor_us": round(ours["floor_us"], 2), "rel_error": ours["rel_error"]}
    return row | {"peers_us": {name: round(us, 2) for name, us in peers_us.items()}}
