"""How far quantizing moves a trained model's predictions, with and without the search for scales."""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import blockscale
import torch
import transformers

from bench import recording
from bench.pytorch.perplexity import read_windows
from bench.results import Json


@torch.no_grad()
def log_probabilities(model: Any, window: torch.Tensor) -> torch.Tensor:
    """A model with an encoder gets the first half of the window there, and predicts the second."""
    if model.config.is_encoder_decoder:
        given, wanted = window[None].chunk(2, dim=1)
        return torch.log_softmax(model(given, labels=wanted).logits[0], dim=-1)
    return torch.log_softmax(model(window[None]).logits[0], dim=-1)


def measured_rows(plain: Any, name: str, windows: torch.Tensor) -> Iterator[Json]:
    """The divergences are in nats a token. Activations are float32."""
    reference = copy.deepcopy(plain).float()
    wanted = [log_probabilities(reference, window) for window in windows]

    def divergence(format: str, search_scales: bool) -> float:
        model = blockscale.quantize_model(copy.deepcopy(plain), format, search_scales=search_scales).float()
        terms = (
            torch.nn.functional.kl_div(log_probabilities(model, window), own, reduction="batchmean", log_target=True)
            for window, own in zip(windows, wanted, strict=True)
        )
        return round(sum(map(float, terms)) / len(windows), 5)

    for format in ("nvfp4", "mxfp4"):
        row = {"suite": "divergence", "case": f"{name}/{format}", "size": sum(map(len, wanted))}
        yield row | {"absmax_kl": divergence(format, False), "kl": divergence(format, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    recording.add_flags(parser)
    options = parser.parse_args()
    has_encoder = transformers.AutoConfig.from_pretrained(options.model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    plain = auto.from_pretrained(options.model, dtype=torch.bfloat16)
    windows = read_windows(options.model, options.text, options.windows)
    recording.record(measured_rows(plain, Path(options.model).name, windows), "cpu", options)


if __name__ == "__main__":
    main()
