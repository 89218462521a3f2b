"""Input past a limit is refused by name, with no more than 2 seconds of CPU time and 1 GiB of memory."""

import json
import os
import resource
import struct

import pytest
import torch
from command import attempt, blockscale, refusal
from raw_files import write_entries
from safetensors import safe_open
from safetensors.torch import save_file

LAYER = "model.layers.0.mlp."


def caps(memory=resource.RLIMIT_AS):
    def apply():
        resource.setrlimit(memory, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (2, 2))

    # On a busy machine, a thread that spins for another would use the CPU time up.
    return {"preexec_fn": apply, "env": os.environ | {"OMP_WAIT_POLICY": "passive"}}


def weight(name, *shape):
    """In MXFP4, as a hole in the file."""
    *outer, cols = shape
    return {
        f"{name}.weight": ("U8", [*outer, cols // 2], None),
        f"{name}.weight_scale": ("U8", [*outer, cols // 32], None),
    }


def dense(width=32, hidden=32):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {k: v for part, shape in shapes.items() for k, v in weight(f"{LAYER}{part}_proj", *shape).items()}


def stacked(experts):
    router = {f"{LAYER}router.layer.weight": ("BF16", [experts, 32], None)}
    return router | weight(f"{LAYER}input_linear", experts, 64, 32) | weight(f"{LAYER}output_linear", experts, 32, 32)


def write(folder, entries, top_k=1):
    write_entries(folder / "model.safetensors", entries)
    config = {"model_type": "granitemoe", "hidden_act": "silu", "num_experts_per_tok": top_k}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_all_refuse(folder, expected, commands=("inspect", "run", "dequantize", "verify")):
    for command in commands:
        flags = [folder / "out.safetensors"] if command == "dequantize" else []
        assert expected in refusal(command, folder, *flags, reports=command == "verify", **caps()), command


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (stacked(8193), "the number of experts is 8193, past the limit of 8192"),
        (weight(f"{LAYER}gate_proj", 2**20 + 1, 32), "N is 1048577, past the limit of 1048576"),
        (weight(f"{LAYER}gate_proj", 1, 2**20 + 32), "K is 1048608, past the limit of 1048576"),
    ],
    ids=["experts", "N", "K"],
)
def test_a_weight_past_a_limit(tmp_path, entries, expected):
    assert_all_refuse(write(tmp_path, entries), expected)


def test_top_k_past_its_limit(tmp_path):
    assert_all_refuse(
        write(tmp_path, stacked(128), 65), "is 65, but must be from 1 to 64", ("inspect", "run", "verify")
    )


def test_weights_at_the_limits(tmp_path):
    assert blockscale("run", write(tmp_path, stacked(8192), 64), "--tokens", 0, "--device", "cpu")["experts"] == 8192
    assert blockscale("inspect", write(tmp_path, dense(width=2**20)))["layers"][0]["cannot_run"] is None


def test_tokens_past_their_limit(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write(folder, dense())
    write_entries(tmp_path / "in", {"hidden_states": ("BF16", [2**24 + 1, 32], None)})
    # The smallest such file takes 1 GiB of addresses to map, but no memory.
    assert "16777216" in refusal("run", folder, "--input", tmp_path / "in", **caps(resource.RLIMIT_DATA))
    assert "raise 'ulimit -v'" in refusal("run", folder, "--input", tmp_path / "in", **caps())
    assert "16777216" in refusal("run", folder, "--tokens", 2**24 + 1, status=2, **caps())


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "model.safetensors.index.json"])
def test_json_past_its_limits(tmp_path, name):
    (write(tmp_path, dense()) / "model.safetensors").rename(tmp_path / "shard.safetensors")
    (tmp_path / name).write_text('{"a":' * 129 + "1" + "}" * 129)
    assert_all_refuse(tmp_path, f"{name}: JSON nested past the limit of 128")
    with (tmp_path / name).open("ab") as file:
        file.truncate(2**29 + 1)
    assert_all_refuse(tmp_path, f"{name}: has 536870913 bytes, past the limit of 536870912")
    os.truncate(tmp_path / name, 2**32)
    assert_all_refuse(tmp_path, f"{name}: has 4294967296 bytes, past the limit of 536870912")


def test_a_header_past_its_limits(tmp_path):
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(struct.pack("<Q", 10**6) + b"[" * 10**6)
    assert_all_refuse(tmp_path, "JSON nested past the limit of 128")
    with shard.open("wb") as file:
        file.write(struct.pack("<Q", 2**28 + 1) + b"{")
        file.truncate(2**28 + 9)
    assert_all_refuse(tmp_path, "a header of 268435457 bytes, past the limit of 268435456")


def test_an_empty_weight_takes_no_time_for_its_rows(tmp_path):
    folder = write(tmp_path, weight("a", 8192, 2**21, 0))
    for args in (["verify", folder, "--against", folder], ["dequantize", folder, tmp_path / "out"]):
        assert attempt(*args, **caps()).returncode == 0


def test_a_header_with_many_notes_takes_no_time_for_each_pair_of_them(tmp_path):
    notes = {f"note {index:06}": "" for index in range(100_000)}
    save_file({"a.weight": torch.ones(1, 32)}, tmp_path / "in", metadata=notes)
    assert attempt("quantize", tmp_path / "in", tmp_path / "out", "--format", "mxfp4", **caps()).returncode == 0
    assert safe_open(tmp_path / "out/model.safetensors", "pt").metadata() == notes | {"format": "pt"}


def test_inspect_takes_200_000_tensors(tmp_path):
    entries = {}
    for layer in range(66):
        prefix = f"model.layers.{layer}.mlp."
        entries[f"{prefix}router.layer.weight"] = ("BF16", [512, 32], None)
        for module in (f"{prefix}experts.{e}.{part}_proj" for e in range(512) for part in ("gate", "up", "down")):
            entries |= weight(module, 32, 32)
    report = blockscale("inspect", write(tmp_path, entries))
    assert report["tensors"] > 200_000
    assert [(layer["experts"], layer["cannot_run"]) for layer in report["layers"]] == [(512, None)] * 66
