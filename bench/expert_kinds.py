"""Times layers whose experts are no plain SwiGLU, each beside a SwiGLU layer with as many weights."""

import argparse
from collections.abc import Iterator, Sequence

from bench import command, recording
from bench.results import Json

MODELS = ("nemotron-3-nano", "nemotron-3-super", "gemma-4-26b", "deepseek-v4-flash")
TOKENS = (1, 16, 256, 4096)
TILE = 64  # A width that is no multiple of this is padded, which would slow the SwiGLU layer.


def swiglu_twin(preset: Json) -> tuple[list[str], float]:
    """The flags of the SwiGLU layer of the nearest size, and the preset's weights over that layer's."""
    width = preset["intermediate"] * (1 if preset["gated"] else 2 / 3)
    nearest = round(width / TILE) * TILE
    sizes = {"groups": preset["experts"], "top-k": preset["top_k"], "k": preset["hidden"], "n": nearest}
    return [f"--format={preset['format']}", *(f"--{name}={size}" for name, size in sizes.items())], width / nearest


def _timed(flags: Sequence[str], tokens: Sequence[int]) -> list[Json]:
    return list(command.report("bench", "--operation=moe", f"--tokens={','.join(map(str, tokens))}", *flags)["rows"])


def measured_rows(preset: Json, flags: Sequence[str], tokens: Sequence[int], rounds: int) -> Iterator[Json]:
    """The two layers take turns, and each keeps its best round."""
    twin, weights = swiglu_twin(preset)
    own = [f"--model={preset['name']}", f"--groups={preset['experts']}"]
    runs = [[_timed([*layer, *flags], tokens) for layer in (own, twin)] for _ in range(rounds)]
    for at in range(len(tokens)):
        ours, theirs = (min((run[side][at] for run in runs), key=lambda row: row["us"]) for side in (0, 1))
        yield command.result_row("expert_kinds", preset["name"], ours, {"swiglu": theirs["us"] * weights})


def main() -> None:
    presets = {row["name"]: row for row in command.report("models")["models"]}
    parser = argparse.ArgumentParser(prog="python -m bench.expert_kinds", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=presets, default=MODELS, metavar="MODEL")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--rounds", type=int, default=2)
    recording.add_flags(parser)
    options = parser.parse_args()
    rows = (
        row
        for name in options.models
        for row in measured_rows(presets[name], ["--device=cuda"], options.tokens, options.rounds)
    )
    recording.record(rows, "cuda", options)


if __name__ == "__main__":
    main()
