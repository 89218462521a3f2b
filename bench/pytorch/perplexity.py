"""A trained model's perplexity on a text: as it is, in each format, and with FP8 activations."""

import argparse
import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import blockscale
import torch
import transformers

from bench import recording
from bench.results import Json

WINDOW = 512


def read_windows(model: str, text: Path, count: int) -> torch.Tensor:
    words = " ".join(text.read_text().split())
    tokens: torch.Tensor = transformers.AutoTokenizer.from_pretrained(model)(words, return_tensors="pt").input_ids[0]
    return tokens.unfold(0, WINDOW, WINDOW)[:count]


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(sum(model(window[None], labels=window[None]).loss.item() for window in windows) / len(windows))


def round_to_fp8(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    """What `activations="fp8"` does to a product's input on a GPU."""
    rows = arguments[0].bfloat16().float()
    scales = (rows.abs().amax(-1, keepdim=True) / 448).clamp(min=2**-127).log2().ceil().exp2()
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def widest_row(layer: blockscale.QuantLinear) -> int:
    """The most binades between the scales of a row's nonzero blocks. The FP8 kernels fold up to 11."""
    weight = layer.get_weights()[0]
    scales = weight.scales.view(torch.uint8).int()
    nonzero = blockscale.dequantize(weight).unflatten(1, (-1, 32)).any(2)
    return int((scales.where(nonzero, 0).amax(1) - scales.where(nonzero, 255).amin(1)).max())


def measured_rows(plain: Any, name: str, windows: torch.Tensor) -> Iterator[Json]:
    for format in (None, "mxfp8", "nvfp4", "mxfp4"):
        model = copy.deepcopy(plain)
        size = (blockscale.quantize_model(model, format) if format else model).get_memory_footprint()
        row = {"suite": "perplexity", "case": f"{name}/{format or 'bf16'}", "size": windows.numel(), "bytes": size}
        yield row | {"activations": "f32", "perplexity": round(perplexity(model.float(), windows), 2)}
    layers = [module for module in model.modules() if isinstance(module, blockscale.QuantLinear)]
    for layer in layers:
        layer.register_forward_pre_hook(round_to_fp8)
    figures = {"perplexity": round(perplexity(model, windows), 2), "widest_row": max(map(widest_row, layers))}
    yield row | {"activations": "fp8"} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, from the start")
    recording.add_flags(parser)
    options = parser.parse_args()
    windows = read_windows(options.model, options.text, options.windows)
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    recording.record(measured_rows(plain, Path(options.model).name, windows), "cpu", options)


if __name__ == "__main__":
    main()
