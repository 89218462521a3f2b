"""Finds the marked blocks of the pages, and fills each from one results file."""

import re
from collections.abc import Callable
from pathlib import Path

from bench.report import calls, checkpoints, cpu, headline, models, moe, plot, sweeps, training
from bench.results import Json, read_json, write_text

ROOT = Path(__file__).resolve().parents[2]

# What fills each block, and from which file unless its marker names another. No block sees two devices.
BLOCKS: dict[str, tuple[Callable[[Json], str], str]] = {
    "models-headline": (headline.whole_models, "h200"),
    "training-headline": (headline.training, "h200"),
    "headline": (headline.gpu, "h200"),
    "norm-headline": (headline.norm, "h100"),
    "cpu-headline": (headline.cpu, "cpu"),
    "moe": (moe.markdown, "h200"),
    "moe-sweep": (sweeps.layers, "h200"),
    "dense-sweep": (sweeps.dense, "h200"),
    "portable": (calls.portable, "h200"),
    "expert-kinds": (calls.expert_kinds, "h200"),
    "float-scales": (calls.float_scales, "h200"),
    "odd-scales": (calls.odd_scales, "h200"),
    "selection": (calls.selection, "h200"),
    "calibration": (calls.calibration, "h200"),
    "stand-ins": (calls.stand_ins, "h200"),
    "host": (calls.host_time, "h100"),
    "training": (training.markdown, "h100"),
    "layers": (training.layers, "h200"),
    "lora": (training.lora, "h200"),
    "generate": (models.generation, "h200"),
    "serve": (models.serving, "h200"),
    "perplexity": (models.perplexity, "cpu"),
    "divergence": (models.divergence, "cpu"),
    "eight-bits": (models.eight_bits, "cpu"),
    "cpu": (cpu.markdown, "cpu"),
    "scale-search": (checkpoints.scale_search, "cpu"),
    "checkpoint-tools": (checkpoints.tools, "cpu"),
}
_BEGIN = re.compile(r"<!-- (?P<name>[\w-]+)-results:begin(?: (?P<device>[\w-]+))? -->")


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/**/*.md"))]


def _source(marker: re.Match[str], root: Path) -> Path:
    if marker["name"] not in BLOCKS:
        raise ValueError(f"{marker[0]} names no block; they are {', '.join(BLOCKS)}")
    return root / "bench/results" / f"{marker['device'] or BLOCKS[marker['name']][1]}.json"


def generated(page: Path, root: Path) -> str:
    """The page as it should be."""
    done, rest = "", page.read_text()
    while marker := _BEGIN.search(rest):
        source, end = _source(marker, root), f"<!-- {marker['name']}-results:end -->"
        _, found, after = rest[marker.end() :].partition(end)
        if not found:
            raise ValueError(f"{page} needs the line {end}")
        results = read_json(source)
        text = BLOCKS[marker["name"]][0](results) if results else ""
        if not text:
            raise ValueError(f"{page} has the block {marker['name']}, but {source} has no rows for it")
        done, rest = f"{done}{rest[: marker.end()]}\n{text}\n{end}", after
    return done + rest


def update(root: Path) -> None:
    """Nothing is written unless every page can be."""
    texts = {page: generated(page, root) for page in pages(root)}
    for page, text in texts.items():
        for marker in _BEGIN.finditer(text):
            if marker["name"] == "moe":
                results = read_json(_source(marker, root))
                plot.draw(moe.rows_by_case(results), results["device"], page.with_name(moe.plot_name(results)))
        if text != page.read_text():
            write_text(page, text)
