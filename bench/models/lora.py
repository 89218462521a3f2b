"""The memory and time of a LoRA step through PEFT, with adapters on the linear layers and on the experts."""

import statistics
from pathlib import Path
from typing import Any

import blockscale
import peft
import torch

from bench import recording
from bench.models import flags
from bench.models.generate import microseconds
from bench.models.seeded import config_of, prompts, write_checkpoint
from bench.results import Json

TOKENS, RANK = 2048, 16


def measure(name: str, config: Any, folder: Path, device: str, rounds: int, tokens: int = TOKENS) -> Json:
    """With activation checkpointing and AdamW. The same text comes at every step, so its loss must fall."""
    write_checkpoint(folder, config, device)
    base = blockscale.from_pretrained(folder, device=device)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear", target_parameters=stacks))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, 1e-3, fused=True), []
    text = torch.tensor(prompts(1, tokens, min(config.vocab_size, 100_000)), device=device)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(input_ids=text, labels=text, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    times = [microseconds(step, device) for _ in range(1 + rounds)]
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"{name} does not learn: its loss went from {losses[0]} to {losses[-1]}")
    row: Json = {"suite": "lora", "case": f"{name}/step", "size": tokens, "activations": "bf16", "rank": RANK}
    row |= {"us": round(statistics.median(times[1:])), "trained_parameters": sum(map(torch.numel, trained))}
    if device == "cuda":
        row |= {"peak_allocated_bytes": torch.cuda.max_memory_allocated()}
        row |= {"peak_reserved_bytes": torch.cuda.max_memory_reserved()}
    return row


def main() -> None:
    options = flags.parser_for(__doc__).parse_args()
    with flags.scratch(options) as folder:
        rows = (measure(name, config_of(name), folder / name, "cuda", options.rounds) for name in options.models)
        recording.record(rows, "cuda", options)


if __name__ == "__main__":
    main()
