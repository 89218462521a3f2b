"""Trains a small byte-level language model twice from one seed, in BF16 and in MXFP8, and plots both losses."""

import argparse
import copy
import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import blockscale.nn
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

HEAD_WIDTH = 32
BYTES = 256


def norm_and_linear(width: int, outputs: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.RMSNorm(width, eps=1e-5), torch.nn.Linear(width, outputs, bias=False))


class Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in, self.attention_out = norm_and_linear(width, 3 * width), torch.nn.Linear(width, width)
        self.mlp_in, self.mlp_out = norm_and_linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(gelu(self.mlp_in(x)))


class Model(torch.nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Parameter(0.1 * torch.randn(BYTES, width))
        self.positions = torch.nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = torch.nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = norm_and_linear(width, BYTES)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = self.head(self.blocks(torch.embedding(self.embedding, text[:, :-1]) + self.positions))
        return cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def in_mxfp8(model: Model) -> Model:
    """The same model, with every linear layer but the head in MXFP8, and the norms fused into them."""
    model = copy.deepcopy(model)
    for block in model.blocks:
        for name in ("attention_in", "mlp_in"):
            norm, linear = getattr(block, name)
            fused = blockscale.nn.LayerNormLinear(
                linear.in_features, linear.out_features, bias=False, normalization="RMSNorm"
            )
            fused.layer_norm_weight, fused.weight = norm.weight, linear.weight
            setattr(block, name, fused)
    blockscale.nn.swap_linears(model, skip=["head.*"])
    return model


def train(model: Model, batches: Tensor, held_out: Tensor) -> tuple[list[float], float]:
    """Each step's loss, and the final loss on text that was not trained on."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    steps = len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    losses = []
    for batch in batches:
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return torch.stack(losses).tolist(), model(held_out).item()


def plot(runs: dict[str, tuple[list[float], float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, (losses, final) in runs.items():
        axes.plot(losses, linewidth=0.9, alpha=0.8, label=f"{name}: {final:.3f} on held-out text")
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    for name, default in (("steps", 600), ("batch", 16), ("context", 64), ("width", 128), ("layers", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    windows = torch.tensor(list(text)).unfold(0, options.context + 1, options.context).to(options.device)
    windows = windows[torch.randperm(len(windows))]
    held_out, seen = windows[: len(windows) // 20][:512], windows[len(windows) // 20 :]
    if len(held_out) == 0:
        parser.error(f"--text needs more than {20 * options.context} bytes")
    batches = seen[torch.randint(len(seen), (options.steps, options.batch))]

    model = Model(options.width, options.layers, options.context)
    models = {"BF16": model, "MXFP8": in_mxfp8(model)}
    runs = {}
    for name, one in models.items():
        runs[name] = train(one.to(options.device), batches, held_out)
        print(f"{name}: {runs[name][1]:.4f} nats per byte on held-out text", file=sys.stderr, flush=True)
    plot(runs, options.plot)
    print(json.dumps({name: final for name, (_, final) in runs.items()}))


if __name__ == "__main__":
    main()
