"""The files that a run keeps up to date: results, and the peers' best settings."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from bench.cases import Cell

Json = dict[str, Any]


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


def replace_between(page: str, begin: str, end: str, text: str, page_path: Path) -> str:
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page_path} needs the line {begin}, and later {end}")
    return f"{before}{begin}\n{text}\n{end}{after}"


class SavedSettings:
    """{peer: {cell: settings}}, a line to a cell."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._peers = read_json(path)

    def get(self, peer: str, cell: Cell) -> Json:
        return dict(self._peers.get(peer, {}).get(str(cell), {}))

    def put(self, peer: str, cell: Cell, settings: Json) -> None:
        self._peers.setdefault(peer, {})[str(cell)] = settings
        sections = []
        for name, cells in self._peers.items():
            lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in cells.items())
            sections.append(f" {json.dumps(name)}: {{\n{lines}\n }}")
        write_text(self._path, "{\n" + ",\n".join(sections) + "\n}\n")


def _key(row: Json) -> tuple[str, str, int, str]:
    return row["suite"], row["case"], row["size"], row["activations"]


def _updated(earlier: Json, later: Json) -> Json:
    """At every depth, so that a run without some peer keeps what the other rows' runs said of it."""
    both = [key for key in later if isinstance(later[key], dict) and isinstance(earlier.get(key), dict)]
    return earlier | later | {key: _updated(earlier[key], later[key]) for key in both}


class Results:
    """A row replaces the file's row for the same cell whole, so all its times come from one run. Other rows stay."""

    def __init__(self, path: Path, header: Json) -> None:
        earlier = read_json(path)
        if earlier.get("device", header["device"]) != header["device"]:
            raise ValueError(f"{path} holds results for {earlier['device']}, but this is {header['device']}")
        self._path = path
        self._rows = {_key(row): row for row in earlier.pop("rows", [])}
        self._header = _updated(earlier, header)

    def put(self, row: Json) -> None:
        self._rows[_key(row)] = row
        header = json.dumps(self._header, indent=1).removesuffix("\n}")
        rows = ",\n".join(f"  {json.dumps(row)}" for row in self._rows.values())
        write_text(self._path, f'{header},\n "rows": [\n{rows}\n ]\n}}\n')
