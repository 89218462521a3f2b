"""Loads a seeded checkpoint of gpt-oss-20b's shape, and times it beside the same weights in plain transformers."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import blockscale
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from bench import recording
from bench.results import Json

MODEL = "gpt-oss-20b"
GPT_OSS_20B: dict[str, Any] = {"num_hidden_layers": 24, "num_local_experts": 32}
FIRST_LAYER = "model.layers.0."
PATHS = ("blockscale", "grouped_mm", "eager")
ROUNDS = 3


def seeded_tensors(config: Any, device: str) -> dict[str, torch.Tensor]:
    """The first layer's, and those of no layer."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.GptOssForCausalLM(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    tensors = {}
    with torch.device(device):
        for name, shape in shapes.items():
            if ".layers." in name and not name.startswith(FIRST_LAYER):
                continue
            if name.endswith("_proj"):
                blocks = shape[0], shape[2], shape[1] // 32
                tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
                tensors[f"{name}_scales"] = torch.randint(118, 121, blocks, dtype=torch.uint8)
            else:
                mean, deviation = ("norm" in name), 1 if "embed" in name else 0.02
                tensors[name] = torch.empty(shape, dtype=torch.bfloat16).normal_(mean, deviation)
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def write_checkpoint(folder: Path, device: str, **shape: Any) -> int:
    """Its size in bytes. Every layer has its own copy of the same values."""
    config = transformers.GptOssConfig(**shape)
    tensors = seeded_tensors(config, device)
    layer = {name.removeprefix(FIRST_LAYER): tensor for name, tensor in tensors.items() if FIRST_LAYER in name}
    shards = [{name: tensor} for name, tensor in tensors.items() if FIRST_LAYER not in name]
    for number in range(config.num_hidden_layers):
        shards.append({f"model.layers.{number}.{name}": tensor for name, tensor in layer.items()})
    paths = [folder / f"model-{index}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(save_file, shards, paths))
    document = config.to_diff_dict() | {"dtype": "bfloat16", "quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(document))
    return sum(path.stat().st_size for path in paths)


def seconds(action: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def load(folder: Path, device: str) -> tuple[Any, dict[str, float]]:
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = blockscale.from_pretrained(folder, device=device)
    figures = {"us": (time.perf_counter() - start) * 1e6}
    if device == "cuda":
        figures["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
        figures["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
    return model, figures


@torch.no_grad()
def plain_experts(model: Any) -> list[torch.nn.Module]:
    """What transformers makes of this checkpoint without its Triton kernels: the same values in BF16."""
    experts, _ = model.model.layers[0].mlp.experts.get_weights()
    device = model.device
    gate, up, down = (torch.stack([blockscale.dequantize(e[part].to(device)) for e in experts]) for part in range(3))
    gate_bias, up_bias, down_bias = (torch.stack([e[part] for e in experts]).to(device) for part in range(3, 6))
    state = {
        "gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2).mT.contiguous(),
        "gate_up_proj_bias": torch.stack([gate_bias, up_bias], 2).flatten(1),
        "down_proj": down.mT.contiguous(),
        "down_proj_bias": down_bias,
    }
    with torch.device("meta"):
        modules: list[torch.nn.Module] = [GptOssExperts(model.config) for _ in model.model.layers]
    for module in modules:
        module.load_state_dict({name: tensor.clone() for name, tensor in state.items()}, assign=True)
    return modules


@torch.no_grad()
def compare(model: Any, plain: list[torch.nn.Module], prompt_tokens: int, new_tokens: int) -> Iterator[Json]:
    """Yields the medians so far after each round. Under "grouped_mm", generate decodes with "batched_mm" on a GPU."""
    device, layers = model.device.type, model.model.layers
    packed = [layer.mlp.experts for layer in layers]
    prompt = torch.randint(model.config.vocab_size, (1, prompt_tokens), device=device)

    def select(path: str) -> None:
        for layer, experts in zip(layers, packed if path == "blockscale" else plain, strict=True):
            layer.mlp.experts = experts
        model.set_experts_implementation("eager" if path == "blockscale" else path)

    def generate(count: int) -> float:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds(lambda: model.generate(prompt[:, :32], **options), device)

    logits = {}
    for path in PATHS:
        select(path)
        logits[path] = model(prompt, logits_to_keep=64).logits.float()
        generate(2)
    errors = {path: (own - logits["eager"]).norm(dim=-1) / logits["eager"].norm(dim=-1) for path, own in logits.items()}
    print(json.dumps({"median_logit_error_from_eager": {p: e.median().item() for p, e in errors.items()}}), flush=True)

    steps: dict[str, dict[str, list[float]]] = {phase: {path: [] for path in PATHS} for phase in ("prefill", "decode")}
    for round_number in range(1, ROUNDS + 1):
        for path in PATHS:
            select(path)
            steps["prefill"][path].append(seconds(lambda: model(prompt, logits_to_keep=1), device))
            steps["decode"][path].append((generate(1 + new_tokens) - generate(1)) / new_tokens)
        for phase, size in (("prefill", prompt_tokens), ("decode", 1)):
            us = {path: round(statistics.median(times) * 1e6, 1) for path, times in steps[phase].items()}
            row = {"suite": "generate", "case": f"{MODEL}/{phase}", "size": size, "activations": "bf16"}
            peers_us = {f"transformers_{path}": us[path] for path in PATHS[1:]}
            yield row | {"us": us["blockscale"], "peers_us": peers_us, "rounds": round_number}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=16)
    recording.add_flags(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        size = write_checkpoint(Path(folder), "cuda", **GPT_OSS_20B)
        model, figures = load(Path(folder), "cuda")
    recording.record([{"suite": "load", "case": MODEL, "checkpoint_bytes": size} | figures], "cuda", options)
    recording.record(compare(model, plain_experts(model), options.prompt_tokens, options.new_tokens), "cuda", options)


if __name__ == "__main__":
    main()
