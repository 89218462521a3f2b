"""Times loading, replacing a layer's weights, prefill and `generate` in transformers, with its graph and without."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import blockscale
import torch

from bench import recording
from bench.models import flags
from bench.models.check import Sample, check
from bench.models.seeded import config_of, prompts, write_checkpoint
from bench.results import Json

SHORT_PROMPT, LONG_PROMPT, CHECKED_TOKENS = 32, 4096, 256
# The steps without a graph take ten times as long, so there are fewer.
NEW_TOKENS = {"graph": 128, "eager": 24}


def microseconds(action: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return (time.perf_counter() - start) * 1e6


def load(folder: Path, device: str) -> tuple[Any, Json]:
    models = []
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    figures = {
        "us": round(microseconds(lambda: models.append(blockscale.from_pretrained(folder, device=device)), device))
    }
    figures["checkpoint_bytes"] = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    if device == "cuda":
        figures["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
    return models[0], figures


def pack(model: Any, rounds: int) -> Json:
    """`set_weights` on a layer's experts, from tensors on its device. They are its own, so must give its bytes."""
    layer, device = model.model.layers[0].mlp.experts, model.device
    experts = [
        blockscale.Expert(*(part if part is None else part.to(device) for part in expert))  # type: ignore[arg-type]
        for expert in layer.get_weights()[0]
    ]
    before = layer.packed.clone()
    layer.packed.bitwise_not_()
    times = [microseconds(lambda: layer.set_weights(experts), device.type) for _ in range(1 + rounds)]
    size = sum(part.codes.nbytes + part.scales.nbytes for expert in experts for part in expert[:3])  # type: ignore[union-attr]
    if (layer.packed == before).sum() < size:
        raise ArithmeticError("a layer's own weights pack to other bytes")
    return {"us": round(statistics.median(times[1:])), "bytes": size}


def _sample(tokens: torch.Tensor, logits: torch.Tensor) -> Sample:
    """`logits` predict the last tokens."""
    chosen = logits.float().log_softmax(-1).gather(-1, tokens[:, -logits.shape[1] :, None])[..., 0]
    return Sample(tokens.tolist(), chosen.tolist())


@torch.no_grad()
def steps(model: Any, rounds: int, long_prompt: int = LONG_PROMPT) -> tuple[dict[str, Json], dict[str, Sample]]:
    """The figures of each phase, and a sample of each way to run."""
    device, words = model.device, min(model.config.vocab_size, 100_000)
    short, long = (torch.tensor(prompts(1, length, words), device=device) for length in (SHORT_PROMPT, long_prompt))

    def generate(way: str, count: int, **options: Any) -> Any:
        options |= {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "disable_compile": way == "eager"}
        return model.generate(short, max_new_tokens=count, **options)

    def step_us(way: str) -> float:
        whole, first = (microseconds(lambda n=n: generate(way, n), device.type) for n in (1 + NEW_TOKENS[way], 1))  # type: ignore[misc]
        return (whole - first) / NEW_TOKENS[way]

    first_call_us = microseconds(lambda: generate("graph", 1 + NEW_TOKENS["graph"]), device.type)
    samples = {"prefill": _sample(long, model(long, logits_to_keep=CHECKED_TOKENS + 1).logits[:, :-1])}
    for way, count in NEW_TOKENS.items():
        output = generate(way, 1 + count, return_dict_in_generate=True, output_logits=True)
        samples[way] = _sample(output.sequences, torch.stack(output.logits, 1))
    times = [
        (step_us("graph"), step_us("eager"), microseconds(lambda: model(long, logits_to_keep=1), device.type))
        for _ in range(rounds)
    ]
    graph, eager, prefill = (round(statistics.median(each), 1) for each in zip(*times, strict=True))
    decode = {"size": 1, "us": graph, "peers_us": {"eager": eager}, "first_call_us": round(first_call_us)}
    return {"decode": decode, "prefill": {"size": long_prompt, "us": prefill}}, samples


def measure(name: str, config: Any, folder: Path, device: str, rounds: int, **sizes: int) -> Iterator[Json]:
    write_checkpoint(folder, config, device)
    model, loading = load(folder, device)
    packing = pack(model, rounds)
    phases, samples = steps(model, rounds, **sizes)
    del model
    verdicts = check(config, samples, device)
    if wrong := {way: verdict for way, verdict in verdicts.items() if not verdict.is_right}:
        raise ArithmeticError(f"{name} is wrong: {wrong}")
    yield {"suite": "load", "case": name} | loading
    yield {"suite": "pack", "case": name} | packing
    phases["decode"] |= verdicts["graph"]._asdict() | {"peers_error": {"eager": verdicts["eager"].error}}
    phases["prefill"] |= verdicts["prefill"]._asdict()
    for phase, figures in phases.items():
        yield {"suite": "generate", "case": f"{name}/{phase}", "activations": "bf16", "rounds": rounds} | figures


def main() -> None:
    options = flags.parser_for(__doc__).parse_args()
    with flags.scratch(options) as folder:
        for name in options.models:
            recording.record(measure(name, config_of(name), folder / name, "cuda", options.rounds), "cuda", options)


if __name__ == "__main__":
    main()
