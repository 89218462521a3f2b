"""How far the 8-bit modes move a trained NVFP4 model's predictions. The CPU does to each operand what a GPU does."""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import blockscale
import torch
import transformers
from torch import Tensor
from torch.nn.functional import kl_div, pad

from bench import recording
from bench.pytorch.divergence import log_probabilities
from bench.pytorch.perplexity import read_windows, round_to_fp8
from bench.results import Json

INT8_BLOCK = 128


def rounded_weight(weight: blockscale.Quantized, activations: str | None) -> Tensor:
    scales = weight.scales.view(torch.float8_e4m3fn).float()
    largest = scales.amax(1, keepdim=True).clamp(min=2**-9)
    scales = scales.repeat_interleave(16, 1)
    unscaled = blockscale.dequantize(
        blockscale.Quantized("nvfp4", weight.codes, weight.scales, torch.ones(())), torch.float32
    )
    exact = blockscale.dequantize(weight, torch.float32)
    global_scale = exact.abs().max() / unscaled.abs().max()
    if activations == "fp8":
        unit = largest.log2().floor().exp2() / 32
        return (unscaled / unit).to(torch.float8_e4m3fn).float() * unit * global_scale
    if activations == "int8":
        steps = (scales.double() * (torch.tensor(127 * 256 / 12) / largest)).round()
        units = ((2 * unscaled.abs() / scales.clamp(min=2**-9) * steps + 128) / 256).floor().float()
        return units * unscaled.sign() * (6 * largest / 127) * global_scale
    return exact


def round_to_int8(_: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
    rows = arguments[0].bfloat16().float()
    blocks = pad(rows, (0, -rows.shape[-1] % INT8_BLOCK)).unflatten(-1, (-1, INT8_BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=2**-120)
    rounded: Tensor = (blocks * (torch.tensor(127.0) / largest)).round() * (largest / 127)
    return rounded.flatten(-2)[..., : rows.shape[-1]]


ROUNDINGS = {"fp8": round_to_fp8, "int8": round_to_int8}


@torch.no_grad()
def measured_rows(plain: Any, name: str, windows: Tensor) -> Iterator[Json]:
    """The divergences are from the BF16 model, in nats a token."""
    quantized = blockscale.quantize_model(copy.deepcopy(plain), "nvfp4")
    weights = {
        path: module.get_weights()[0]
        for path, module in quantized.named_modules()
        if isinstance(module, blockscale.QuantLinear)
    }
    model, outliers = plain.float(), [0.0]

    def note_outlier(_: torch.nn.Module, arguments: tuple[Tensor]) -> None:
        rows = arguments[0].abs()
        outliers.append(float(rows.max() / rows.mean()))

    def predictions(hook: Any) -> list[Tensor]:
        hooks = [model.get_submodule(path).register_forward_pre_hook(hook) for path in weights if hook]
        results = [log_probabilities(model, window) for window in windows]
        for one in hooks:
            one.remove()
        return results

    wanted = predictions(note_outlier)

    def divergence(activations: str | None) -> float:
        for path, weight in weights.items():
            model.get_submodule(path).weight.copy_(rounded_weight(weight, activations))
        pairs = zip(predictions(ROUNDINGS.get(activations or "")), wanted, strict=True)
        return round(
            sum(float(kl_div(*pair, reduction="batchmean", log_target=True)) for pair in pairs) / len(wanted), 5
        )

    row = {"suite": "eight_bits", "case": name, "size": sum(map(len, wanted)), "outlier": round(max(outliers))}
    yield row | {"kl": divergence(None)} | {f"{mode}_kl": divergence(mode) for mode in ROUNDINGS}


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
