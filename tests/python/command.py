"""Runs the built command, and reads and writes the files that it works on."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(os.environ.get("BLOCKSCALE_COMMAND", ROOT / "build/bin/blockscale"))
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1e-2, torch.float32: 1e-5}


def attempt(*args, **options):
    return subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True, timeout=600, **options)


def blockscale(*args):
    """The JSON report of a command that must succeed. It may warn only of a dialect that was named."""
    result = attempt(*args, "--json")
    assert result.returncode == 0, result.stderr
    assert not result.stderr or ("--dialect" in args and result.stderr.endswith("to its default\n")), result.stderr
    return json.loads(result.stdout)


def refusal(*args, status=1, reports=False, **options):
    """The one line of a command that must fail. Only one that `reports` may print anything else."""
    result = attempt(*args, **options)
    assert (result.returncode, bool(result.stdout)) == (status, reports), result.stderr
    assert result.stderr.startswith("blockscale: "), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def run_layer(checkpoint, scratch, states, *flags, device="cpu", **routing):
    save_file({"hidden_states": states, **routing}, scratch / "input.safetensors")
    paths = ["--input", scratch / "input.safetensors", "--output", scratch / "output.safetensors"]
    blockscale("run", checkpoint, *paths, "--device", device, *flags)
    output = load_file(scratch / "output.safetensors")["output"].clone()
    assert (output.dtype, output.shape) == (states.dtype, states.shape)
    return output


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def seeded_states(tokens=24, hidden=128):
    """Values that BF16 holds exactly, so that one expected output serves every type."""
    return torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(1)).bfloat16().float()


def read_tensors(folder):
    return {name: value.clone() for shard in folder.glob("*.safetensors") for name, value in load_file(shard).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_model(folder, tensors, config=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def same_bytes(a, b):
    flat = [tensor.reshape(-1).view(torch.uint8) for tensor in (a, b)]
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*flat)
