"""A checkpoint as a plain transformers model, and how far another model's logits are from its."""

import torch
import transformers
from command import blockscale as command
from command import read_config, read_tensors, same_bytes, write_model

TOKENS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(3))


def restacked(tensors, family):
    """For some families transformers reads experts only as stacks."""
    is_gpt_oss = family == "gpt_oss"
    stacks = ("experts.gate_up_proj", "experts.down_proj")
    if family == "granitemoe":
        stacks = ("input_linear.weight", "output_linear.weight")
    for first in [name for name in tensors if ".experts.0.gate_proj." in name]:
        prefix, _, kind = first.partition("experts.0.gate_proj.")
        count = sum(name.startswith(prefix) and name.endswith(f".gate_proj.{kind}") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}experts.{id}.{part}_proj.{kind}") for id in range(count)])
            for part in ("gate", "up", "down")
        )
        gate_up = torch.stack([gate, up], 2).flatten(1, 2) if is_gpt_oss else torch.cat([gate, up], 1)
        for name, stack in zip(stacks, (gate_up, down), strict=True):
            stack = stack.mT if is_gpt_oss and kind == "weight" else stack
            tensors[prefix + name + "_bias" * (kind == "bias")] = stack
    return tensors


def load_plain(tensors, config, folder):
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if config["model_type"] in ("gpt_oss", "granitemoe", "mixtral"):
        tensors = restacked(tensors, config["model_type"])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        write_model(folder, {name: tensor.contiguous() for name, tensor in tensors.items()}, config),
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model


def dequantized(checkpoint, scratch):
    """In F32, by the command, which other tests hold to the producers' decoders."""
    command("dequantize", checkpoint, scratch / "decoded", "--dtype", "f32")
    return load_plain(read_tensors(scratch / "decoded"), read_config(checkpoint), scratch / "plain")


@torch.no_grad()
def assert_same_logits(model, plain, tokens=TOKENS):
    """16 bits can tip a router's close choice, which changes that token much. So there the median token is judged."""
    got, want = model(tokens.to(model.device)).logits.cpu().double(), plain(tokens).logits.double()
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    if model.dtype == torch.float32:
        assert errors.max() < 1e-4
    else:
        assert errors.median() < 4e-2


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not same_bytes(got[name], want[name])] == []
