"""The files that a run keeps up to date: results, and the peers' best settings."""

import json
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]

FOLDER = Path(__file__).resolve().parent / "results"


def device_label(device: str) -> str:
    """`h100` for "NVIDIA H100 80GB HBM3"."""
    words = re.findall(r"[a-z0-9]+", device.lower())
    return next((word for word in words if any(letter.isdigit() for letter in word)), "-".join(words))


def head_commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.run(
            command, cwd=Path(__file__).parent, check=True, capture_output=True, text=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_text())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def write_text(path: Path, text: str) -> None:
    """By rename, so that an interrupted run leaves a whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


class SavedSettings:
    """{peer: {cell: settings}}, a line to a cell. A cell's key is its text."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._peers = read_json(path)

    def get(self, peer: str, cell: object) -> Json:
        return dict(self._peers.get(peer, {}).get(str(cell), {}))

    def put(self, peer: str, cell: object, settings: Json) -> None:
        self._peers.setdefault(peer, {})[str(cell)] = settings
        sections = []
        for name, cells in self._peers.items():
            lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in cells.items())
            sections.append(f" {json.dumps(name)}: {{\n{lines}\n }}")
        write_text(self._path, "{\n" + ",\n".join(sections) + "\n}\n")


def _key(row: Json) -> tuple[object, ...]:
    return row["suite"], row["case"], row.get("size"), row.get("activations")


def _updated(earlier: Json, later: Json) -> Json:
    """At every depth, so that a run without some peer keeps what the other rows' runs said of it."""
    both = [key for key in later if isinstance(later[key], dict) and isinstance(earlier.get(key), dict)]
    return earlier | later | {key: _updated(earlier[key], later[key]) for key in both}


class Results:
    """A row replaces the file's row for the same cell whole, so all its times come from one run. Other rows stay."""

    def __init__(self, path: Path, header: Json, replacing: Sequence[str] = ()) -> None:
        """Earlier rows of the suites in `replacing` do not stay."""
        earlier = read_json(path)
        kept = [row for row in earlier.pop("rows", []) if row["suite"] not in replacing]
        # The file's device stands for that of every row that names none, so it can change only when those are gone.
        is_another = "device" in header and earlier.get("device", header["device"]) != header["device"]
        if is_another and any("device" not in row for row in kept):
            raise ValueError(f"{path} holds results for {earlier['device']}, but this is {header['device']}")
        self._path = path
        self._rows = {_key(row): row for row in kept}
        self._header = _updated(earlier, header)

    def put(self, row: Json) -> None:
        self._rows[_key(row)] = row
        header = json.dumps(self._header | {"rows": []}, indent=1).removesuffix("]\n}")
        rows = ",\n".join(f"  {json.dumps(row)}" for row in self._rows.values())
        write_text(self._path, f"{header}\n{rows}\n ]\n}}\n")
