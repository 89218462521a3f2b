"""The rows that a run of the MoE benchmark is asked for, and who is timed for each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.cases import ROUTINGS, TABLE_MODELS, Cell, presets
from bench.contenders import FP8_PEER, OURS, OURS_INVARIANT, can_run

FORM = "MODEL[/ROUTING]@TOKENS[,TOKENS...][:fp8][:invariant]"
_PATTERN = re.compile(r"([^/@]+)(?:/(\w+))?@([1-9][0-9]*(?:,[1-9][0-9]*)*)(:fp8)?(:invariant)?")


@dataclass(frozen=True)
class Entry:
    cell: Cell
    activations: str = "bf16"
    invariant: bool = False  # Whether the batch-invariant mode is timed too.

    def contenders(self, names: Sequence[str]) -> dict[str, str]:
        """For each of the row's times, the contender that gives it."""
        is_fp8 = self.activations == "fp8"
        wanted = {name: name for name in names if (is_fp8 or name != FP8_PEER) and can_run(name, self.cell.model)}
        if OURS in names:
            ours = (OURS, OURS_INVARIANT) if self.invariant else (OURS,)
            wanted |= {name: f"{name}_fp8" if is_fp8 else name for name in ours}
        return wanted


def parse(text: str) -> list[Entry]:
    """Reads FORM. The model `table` stands for the MoE table's four."""
    match = _PATTERN.fullmatch(text)
    if match is None:
        raise ValueError(f"'{text}' is not {FORM}")
    name, routing, tokens, fp8, invariant = match.groups()
    if name != "table" and name not in presets():
        raise ValueError(f"'{text}': the models are {', '.join(presets())}, or table")
    if routing is not None and routing not in ROUTINGS:
        raise ValueError(f"'{text}': the routings are {', '.join(ROUTINGS)}")
    named = [presets()[name] for name in (TABLE_MODELS if name == "table" else [name])]
    if fp8 and any(model.format == "mxfp8" or not model.is_swiglu for model in named):
        raise ValueError(f"'{text}': FP8 activations need FP4 weights, and their check needs SwiGLU experts")
    return [
        Entry(Cell(model, int(count), routing or "uniform"), "fp8" if fp8 else "bf16", bool(invariant))
        for model in named
        for count in tokens.split(",")
    ]


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """One for each row, which times the batch-invariant mode if any of its namesakes does."""
    rows: dict[tuple[Cell, str], Entry] = {}
    for entry in entries:
        if entry.invariant or (entry.cell, entry.activations) not in rows:
            rows[entry.cell, entry.activations] = entry
    return list(rows.values())
