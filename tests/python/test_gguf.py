"""Files written by the gguf package, against its own decoder and against the same model in safetensors."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from command import attempt, blockscale, read_config, read_tensors, refusal, run_layer, seeded_states, write_model
from gguf_files import Type, convert, layer_tensors, write_gguf
from models import FAMILIES
from safetensors.numpy import load_file

UP = "blk.1.ffn_up_exps."
# NVFP4's records need K to be a multiple of 64.
MODELS = [*((family, "mxfp4") for family in FAMILIES), ("qwen3_moe", "nvfp4"), ("deepseek_v3", "nvfp4")]


@pytest.fixture
def source(quantized):
    return quantized("deepseek_v3")


def output_of(checkpoint, scratch):
    return run_layer(checkpoint, scratch, seeded_states(), "--layer", 1)


@pytest.mark.parametrize(("family", "format_name"), MODELS)
def test_a_layer_gives_the_bits_of_its_safetensors_twin(plain, quantized, tmp_path, family, format_name):
    folder = quantized(family, "modelopt", format_name)
    path = convert(folder, tmp_path / "model.gguf")
    renormalised = {"norm_topk_prob": True} if family == "qwen3_moe" else {}
    twin = write_model(tmp_path / "twin", read_tensors(folder), read_config(folder) | renormalised)
    assert torch.equal(output_of(path, tmp_path), output_of(twin, tmp_path))

    report, want = blockscale("inspect", path), blockscale("inspect", folder)
    assert (report["dialect"], report["family"], list(report["formats"])) == ("gguf", family, [format_name])
    for layer in (report["layers"][0], want["layers"][1]):
        del layer["prefix"], layer["bytes"]
    assert report["layers"] == want["layers"][1:]

    ours, theirs = (blockscale("verify", model, "--against", plain(family)) for model in (path, folder))
    assert (ours["warnings"], ours["layers"][0]["ok"]) == ([], True)
    assert ours["against"]["layers"] == [row for row in theirs["against"]["layers"] if row["layer"] == 1]


def test_dequantize_agrees_with_the_packages_decoder(tmp_path):
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 5, 128), np.float32)
    every_mx, every_nv = (random.integers(256, size=(250, size), dtype=np.uint8) for size in (17, 36))
    every_mx[:, 0] = np.arange(250)
    every_nv[:, :4] = (np.arange(1000) % 255).reshape(250, 4)
    tensors = {
        "stack.weight": (gguf.quantize(values, Type.MXFP4), Type.MXFP4),
        "unusual_name": (every_mx, Type.MXFP4),
        "bare.weight": (every_nv, Type.NVFP4),
        "scaled.weight": (every_nv.reshape(5, 25, 72), Type.NVFP4),
        "q8.weight": (gguf.quantize(values, Type.Q8_0), Type.Q8_0),
        "half.weight": (values.astype(np.float16), Type.F16),
    }
    want = {name: gguf.dequantize(*entry) for name, entry in tensors.items()}
    scale = random.uniform(0.1, 2, 5).astype(np.float32)
    want["scaled.weight"] *= scale[:, None, None]
    path = write_gguf(tmp_path / "a.gguf", tensors | {f"scaled.{n}": (scale, None) for n in ("scale", "input_scale")})
    report = blockscale("dequantize", path, tmp_path / "out", "--dtype", "f32")
    assert (report["converted"], report["copied"]) == (5, 1)
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    got = load_file(tmp_path / "out/model.safetensors")
    assert got.keys() == want.keys()
    for name, value in want.items():
        np.testing.assert_array_equal(got[name], value, name)


def test_the_size_of_every_type(tmp_path):
    """A size too large runs past the end, and one too small misses the truncation."""
    for kind, (_, record_bytes) in gguf.GGML_QUANT_SIZES.items():
        if kind != Type.Q8_1:  # For activations, and never stored.
            path = write_gguf(tmp_path / "a.gguf", {"a": (np.zeros((3, 2 * record_bytes), np.uint8), kind)})
            assert blockscale("inspect", path)["bytes"] == 6 * record_bytes, kind


def test_gate_and_up_in_one_stack(quantized, tmp_path):
    folder = quantized("mixtral", "modelopt", "mxfp4")
    tensors = layer_tensors(folder, 1)
    (gate, kind), (up, _) = (tensors.pop(f"blk.1.ffn_{part}_exps.weight") for part in ("gate", "up"))
    tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], 1), kind
    assert torch.equal(output_of(convert(folder, tmp_path / "a.gguf", tensors), tmp_path), output_of(folder, tmp_path))


def test_another_alignment_no_extension_and_a_strangers_config(source, tmp_path):
    path = convert(source, tmp_path / "sha256-blob é", add_keys=lambda writer: writer.add_custom_alignment(256))
    for name in ("config.json", "hf_quant_config.json"):
        (tmp_path / name).write_text("not JSON")
    assert torch.equal(output_of(path, tmp_path), output_of(source, tmp_path))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_opens_from_any_part(source, tmp_path, small_first_shard):
    convert(source, tmp_path / "mon modèle.gguf", split_max_tensors=4, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert blockscale("inspect", parts[0])["files"] == len(parts) > 3
    want = output_of(source, tmp_path)
    for part in (parts[0], parts[-1]):
        assert torch.equal(output_of(part, tmp_path), want)
    assert "is the input" in refusal("run", parts[0], "--output", parts[1])

    parts[1].write_bytes(parts[2].read_bytes())
    assert f"do not say that it is part 2 of {len(parts)}" in refusal("inspect", parts[0])
    parts[1].unlink()
    assert f"{parts[1]}: this shard is missing" in refusal("inspect", parts[0])
    assert "only if its name ends in -00001-of-" in refusal("inspect", parts[0].rename(tmp_path / "renamed.gguf"))


def test_each_missing_tensor_is_named(source, tmp_path):
    tensors = layer_tensors(source, 1)
    for name in [name for name in tensors if not name.endswith(("scale", "norm.weight"))]:
        path = convert(source, tmp_path / "a.gguf", {key: value for key, value in tensors.items() if key != name})
        assert f"the tensor '{name}' is missing" in refusal("run", path)


def test_a_lost_global_scale_is_a_warning(source, tmp_path):
    tensors = layer_tensors(source, 1)
    del tensors[f"{UP}scale"]
    (warning,) = blockscale("verify", convert(source, tmp_path / "a.gguf", tensors))["warnings"]
    assert f"'{UP}weight' has no global scale" in warning


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        (f"{UP}scale", lambda old: (old[0][:3], None), "is F32 [3], but must hold one value, or one for each expert"),
        (f"{UP}scale", lambda old: (0 * old[0], None), "is 0, but must be finite and above 0"),
        (f"{UP}weight", lambda old: (old[0][:, :32], old[1]), "is NVFP4 [8, 32, 128] and so holds a weight of"),
        (f"{UP}weight", lambda old: (np.full_like(old[0], 255), old[1]), "holds a NaN in row 0 of expert 0"),
        (f"{UP}weight", lambda _: (np.zeros((8, 64, 72), np.uint8), Type.Q4_0), "is Q4_0, which is neither"),
        ("blk.1.ffn_gate_inp_shexp.weight", lambda _: (np.ones(128, np.float32), None), "is no part of a deepseek_v3"),
    ],
)
def test_a_bad_tensor(source, tmp_path, name, change, expected):
    tensors = layer_tensors(source, 1)
    path = convert(source, tmp_path / "a.gguf", tensors | {name: change(tensors.get(name))})
    assert f"'{name}' {expected}" in refusal("run", path)
    report = json.loads(attempt("verify", path, "--json").stdout)
    assert any(expected in sentence for sentence in report["faults"] + report["warnings"])


@pytest.mark.parametrize(
    ("add_keys", "expected"),
    [
        (lambda writer: writer.add_expert_count(9), "'deepseek2.expert_count' is 9, but"),
        (lambda writer: writer.add_expert_used_count(9), "'deepseek2.expert_used_count' is 9, but"),
        (lambda writer: writer.add_uint32("deepseek2.expert_gating_func", 1), 'gating_func\' is "softmax", but'),
        (lambda writer: writer.add_swiglu_clamp_exp([7.0]), "'deepseek2.swiglu_clamp_exp' is"),
        (lambda writer: writer.add_string("general.architecture", "llama4"), "'general.architecture' is \"llama4\""),
        (lambda writer: writer.add_uint32("general.alignment", 0), "'general.alignment' is 0, but"),
    ],
)
def test_metadata_that_cannot_be_honoured(source, tmp_path, add_keys, expected):
    assert expected in refusal("run", convert(source, tmp_path / "a.gguf", add_keys=add_keys))


def replaced(data, offset, layout, value):
    return data[:offset] + struct.pack(layout, value) + data[offset + struct.calcsize(layout) :]


def after_name(data, name):
    return data.index(name) + len(name)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: b"", "is empty, not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "is an HTML page"),
        (lambda data: bytes(100), "does not start with 'GGUF'"),
        (lambda data: replaced(data, 4, "<I", 1), "is GGUF version 1"),
        (lambda data: replaced(data, 4, ">I", 3), "is big-endian"),
        (lambda data: replaced(data, 8, "<Q", 2**63), "tensors, past the limit of 1048576"),
        (lambda data: replaced(data, 16, "<Q", 2**64 - 1), "keys, past the limit of 65536"),
        (lambda data: replaced(data, 24, "<Q", 2**64 - 1), "a header past the limit of 268435456"),
        (lambda data: replaced(data, after_name(data, b"architecture"), "<I", 13), "the unknown type 13"),
        (lambda data: replaced(data, after_name(data, b"first"), "<I", 5), "5 dimensions, past the limit of 4"),
        (lambda data: replaced(data, after_name(data, b"first") + 4, "<Q", 48), "needs rows of a multiple of 32"),
        (lambda data: replaced(data, after_name(data, b"first") + 12, "<Q", 2**55), "too large for any file"),
        (lambda data: replaced(data, after_name(data, b"other") + 24, "<Q", 0), "overlaps"),
        (lambda data: replaced(data, after_name(data, b"other") + 24, "<Q", 545), "no multiple of 32"),
        (lambda data: data.replace(b"other", b"first"), "'first' appears twice"),
        (lambda data: data.replace(b"other", b"\xffther"), "is not UTF-8"),
    ],
)
def test_a_damaged_file(tmp_path, change, expected):
    entry = np.zeros((32, 17), np.uint8), Type.MXFP4
    path = write_gguf(tmp_path / "a.gguf", {"first": entry, "other": entry})
    path.write_bytes(change(path.read_bytes()))
    assert expected in refusal("inspect", path)


def test_every_truncation_is_noticed(tmp_path):
    path = write_gguf(
        tmp_path / "a.gguf", {"a": (np.zeros(8, np.float32), None)}, "x", lambda w: w.add_array("k", ["v"])
    )
    whole = path.read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        assert "is truncated" in refusal("inspect", path)


def test_what_cannot_be_converted_is_named(source, tmp_path):
    other = {"output.weight": (np.zeros((2, 210), np.uint8), Type.Q6_K)}
    path = convert(source, tmp_path / "a.gguf", layer_tensors(source, 1) | other)
    assert "some weights were not checked: 1 tensor of type Q6_K" in refusal("verify", path, reports=True)
    assert "'output.weight' is Q6_K, but" in refusal("dequantize", path, tmp_path / "out")
    assert "quantize reads only safetensors" in refusal("quantize", path, tmp_path / "out", "--format", "mxfp4")
    assert "name one of its .gguf files" in refusal("inspect", tmp_path)


def test_a_key_that_would_change_the_result(source, tmp_path):
    def with_key(key, value):
        return convert(source, tmp_path / "a.gguf", add_keys=lambda writer: writer.add_uint32(key, value))

    for command, *rest in (["run"], ["dequantize", tmp_path / "out"]):
        assert "has the key 'prism.hadamard.version'" in refusal(command, with_key("prism.hadamard.version", 1), *rest)
    assert "'deepseek2.expert_new_scale' is 2, but" in refusal("run", with_key("deepseek2.expert_new_scale", 2))
    for harmless in (("deepseek2.expert_new_scale", 0), ("deepseek2.rope.new_option", 2)):
        assert blockscale("run", with_key(*harmless), "--device=cpu")["ok"]
