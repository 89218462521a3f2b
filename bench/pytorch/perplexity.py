"""A trained model's perplexity on a text, as it is and in each format. Activations are float32."""

import argparse
import copy
import json
import math
from pathlib import Path
from typing import Any

import blockscale
import torch
import transformers

WINDOW = 512


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(sum(model(window[None], labels=window[None]).loss.item() for window in windows) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, from the start")
    options = parser.parse_args()
    text = " ".join(options.text.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, WINDOW, WINDOW)[: options.windows]
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    for format in (None, "mxfp8", "nvfp4", "mxfp4"):
        model = copy.deepcopy(plain)
        size = (blockscale.quantize_model(model, format) if format else model).get_memory_footprint()
        figures = {"tokens": windows.numel(), "perplexity": round(perplexity(model.float(), windows), 2)}
        print(json.dumps({"weights": format or "bf16", "bytes": size} | figures), flush=True)


if __name__ == "__main__":
    main()
