"""Times vLLM with the plug-in beside its own back ends. The engines start side by side, and then take turns."""

import importlib.metadata
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bench import recording
from bench.models import flags
from bench.models.check import Verdict, check
from bench.models.engine import BACK_ENDS, Engine
from bench.models.seeded import config_of, write_checkpoint
from bench.results import Json

OURS = {"blockscale": "bf16", "blockscale_fp8": "fp8"}
_CALL_SECONDS = 120

Key = tuple[str, str]  # A model and a back end.
Cell = tuple[str, int]  # A phase and its size.


class Engines:
    """One that fails loses only its own figures."""

    def __init__(self, engines: dict[Key, Engine]) -> None:
        self.running, self.failures = engines, dict[Key, str]()

    def call(self, name: str, seconds: float, together: bool = False) -> dict[Key, Any]:
        answers, deadline = {}, time.monotonic() + seconds
        for engine in self.running.values() if together else ():
            engine.ask(name)
        for key, engine in list(self.running.items()):
            try:
                if not together:
                    engine.ask(name)
                answers[key] = engine.answer(deadline - time.monotonic() if together else seconds)
            except (EOFError, OSError) as error:
                self.failures[key] = f"{type(error).__name__} in {name}"
                print(f"{' '.join(key)}: {self.failures[key]}; see {engine.log}", file=sys.stderr, flush=True)
                self.running.pop(key).close()
        return answers


def rows_of(
    model: str,
    figures: Mapping[str, Mapping[str, Any]],
    verdicts: Mapping[tuple[str, Cell], Verdict],
    failures: Mapping[str, str],
) -> Iterator[Json]:
    """`figures` has each back end's "rounds", "load_us" and "gpu_us". A wrong output gets no time."""
    wrong = {back_end: f"{cell[0]} is wrong: {one}" for (back_end, cell), one in verdicts.items() if not one.is_right}
    sound = {back_end: own for back_end, own in figures.items() if back_end not in wrong}
    peers, not_measured = [back_end for back_end in sound if back_end not in OURS], {**failures, **wrong}
    common = {"suite": "serve", "not_measured": not_measured} if not_measured else {"suite": "serve"}
    for ours in sound.keys() & OURS:
        for cell in sound[ours]["rounds"][0]:
            us = {one: round(statistics.median(times[cell] for times in sound[one]["rounds"]), 1) for one in sound}
            row = common | {"case": f"{model}/{cell[0]}", "size": cell[1], "activations": OURS[ours], "us": us[ours]}
            row |= {"peers_us": {peer: us[peer] for peer in peers}, "rounds": len(sound[ours]["rounds"])}
            if cell in sound[ours]["gpu_us"]:
                gpu_us = {one: round(sound[one]["gpu_us"][cell], 1) for one in sound}
                row |= {"gpu_us": gpu_us[ours], "peers_gpu_us": {peer: gpu_us[peer] for peer in peers}}
            yield (
                row
                | verdicts[ours, cell]._asdict()
                | {"peers_error": {one: verdicts[one, cell].error for one in peers}}
            )
    if "blockscale" in sound:
        us = {one: round(sound[one]["load_us"]) for one in sound}
        yield common | {"case": f"{model}/load", "us": us["blockscale"], "peers_us": {peer: us[peer] for peer in peers}}


def main() -> int:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--back-ends", nargs="+", choices=BACK_ENDS, default=list(BACK_ENDS))
    parser.add_argument("--start-seconds", type=float, default=900, help="how long the engines may take to start")
    parser.add_argument("--pause", action="store_true", help="wait for a line of input before timing anything")
    options = parser.parse_args()
    configs = {model: config_of(model) for model in options.models}
    # Only MXFP4 weights go with FP8 activations.
    keys = [(model, one) for model in configs for one in options.back_ends if "fp8" not in one or "gpt-oss" in model]
    with flags.scratch(options) as folder:
        for model, config in configs.items():
            write_checkpoint(folder / model, config, "cuda")
        engines = Engines({key: Engine(folder / key[0], key[1]) for key in keys})
        try:
            samples = engines.call("samples", options.start_seconds, together=True)
            engines.call("times", _CALL_SECONDS, together=True)  # Some back ends compile for each new size.
            if options.pause:
                input("The engines are ready.\n")
            rounds = [engines.call("times", _CALL_SECONDS) for _ in range(options.rounds)]
            gpu_us, load_us = engines.call("gpu_us", _CALL_SECONDS), engines.call("load_us", _CALL_SECONDS)
        finally:
            for engine in engines.running.values():
                engine.close()
    for model, config in configs.items():
        own = [key for key in engines.running if key[0] == model]
        figures = {
            key[1]: {"rounds": [one[key] for one in rounds], "gpu_us": gpu_us[key], "load_us": load_us[key]}
            for key in own
        }
        verdicts = (
            check(config, {(key[1], cell): one for key in own for cell, one in samples[key].items()}, "cuda")
            if own
            else {}
        )
        failures = {key[1]: cause for key, cause in engines.failures.items() if key[0] == model}
        versions = {name: importlib.metadata.version(name) for name in ("vllm", "torch", "triton")}
        recording.record(
            (row | {"versions": versions} for row in rows_of(model, figures, verdicts, failures)), "cuda", options
        )
        engines.failures |= {(model, back_end): "wrong" for (back_end, _), one in verdicts.items() if not one.is_right}
    return int(any(back_end in OURS for _, back_end in engines.failures))


if __name__ == "__main__":
    sys.exit(main())
