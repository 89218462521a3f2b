"""Bad input gets one line that names the cause, exit status 1, and no output."""

import json
import shutil

import pytest
import torch
from command import attempt, read_tensors, refusal, seeded_states
from safetensors.torch import save_file

LAYER = "model.layers.1.mlp."
UP = f"{LAYER}experts.3.up_proj."
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"


def command_line(command, folder, scratch):
    output = scratch / "out.safetensors"
    flags = {
        "inspect": [],
        "run": ["--layer", 1, "--output", output],
        "dequantize": [output],
        "quantize": [output, "--format", "nvfp4"],
    }
    return [command, folder, *flags[command]]


def assert_refused(folder, scratch, expected, commands=("inspect", "run", "dequantize"), **options):
    output = scratch / "out.safetensors"
    output.write_bytes(b"precious")
    before = sorted(scratch.iterdir())
    for command in commands:
        assert expected in refusal(*command_line(command, folder, scratch), **options), command
    assert (output.read_bytes(), sorted(scratch.iterdir())) == (b"precious", before)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: data[:-1], "the file is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: data + b"\n", "ends in 1 bytes that belong to no tensor"),
        (lambda data: b"", "is empty"),
        (lambda data: bytes(len(data)), "starts with zeros"),
        (lambda data: LFS_POINTER, "is a Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html>\n<html><title>403</title></html>", "is an HTML page"),
        (lambda data: b"PK\x03\x04" + data, "is a zip archive"),
        (lambda data: data.replace(b'"shape"', b'"shape\x00', 1), "header: bad JSON"),
    ],
)
def test_a_damaged_shard(damaged, tmp_path, change, expected):
    shard = damaged() / "model.safetensors"
    shard.write_bytes(change(shard.read_bytes()))
    for text in (f"{shard}: ", expected):
        assert_refused(shard.parent, tmp_path, text, ("inspect", "run", "dequantize", "quantize"))


@pytest.mark.parametrize(("family", "dialect"), [("deepseek_v3", "modelopt"), ("gpt_oss", "compressed-tensors")])
def test_each_missing_tensor_is_named(quantized, damaged, tmp_path, family, dialect):
    names = [name for name in read_tensors(quantized(family, dialect)) if name.startswith(LAYER)]
    names = [name for name in names if ".experts." not in name or ".experts.0." in name or ".experts.5." in name]
    assert len(names) > 20
    for name in names:
        folder = damaged({name: None}, family=family, dialect=dialect)
        assert_refused(folder, tmp_path, f"the tensor '{name}' is missing", ("inspect", "run"))


@pytest.mark.parametrize("config", [{}, {"n_routed_experts": None}, {"model_type": "a_new_family"}], ids=str)
@pytest.mark.parametrize("expert", [3, 7])
def test_a_missing_expert(quantized, damaged, tmp_path, expert, config):
    names = [name for name in read_tensors(quantized("deepseek_v3")) if f"{LAYER}experts.{expert}." in name]
    expected = f"expert {expert} is missing: no tensor starts with '{LAYER}experts.{expert}.'"
    assert_refused(damaged(dict.fromkeys(names), config), tmp_path, expected, ("inspect", "run"))


def scales(*shape, byte=0x38):
    return torch.full(shape, byte, dtype=torch.uint8).view(torch.float8_e4m3fn)


ALL = ("inspect", "run", "dequantize")
READERS = ("run", "dequantize")  # inspect reads no values, and describes what is sound but unsupported.


@pytest.mark.parametrize(
    ("name", "value", "expected", "commands"),
    [
        (f"{UP}weight_scale", None, "is missing", ALL),
        (f"{UP}weight_scale", scales(64, 7), "is F8_E4M3 [64, 7], but", ALL),
        (f"{UP}weight_scale", scales(8, 64), "is F8_E4M3 [8, 64], but", ALL),
        (f"{UP}weight_scale", torch.ones(64, 8), "is F32 [64, 8], which is none of", READERS),
        (f"{UP}weight_scale", scales(64, 8, byte=0x7F), "holds a NaN in row 0", READERS),
        (f"{UP}weight_scale", scales(64, 8, byte=0xFF), "holds a NaN in row 0", READERS),
        (f"{UP}weight_scale_2", torch.ones(2), "is F32 [2], but must hold one value", ALL),
        (f"{UP}weight_scale_2", torch.tensor(1), "is I64, but must be", ALL),
        *(
            (f"{UP}weight_scale_2", torch.tensor(float(value)), f"is {value}, but must be finite and above 0", READERS)
            for value in ("0", "-1", "inf", "nan")
        ),
        (f"{UP}weight", torch.zeros(64, 63, dtype=torch.uint8), "is U8 [64, 63], so K = 126", ALL),
        (f"{UP}weight", torch.zeros(4096, dtype=torch.uint8), "is U8 [4096], but must be a matrix", ALL),
        (f"{UP}pre_quant_scale", torch.ones(128), "is not supported", READERS),
        (f"{UP}weight_global_scale", torch.ones(1), "is not supported", READERS),
        (f"{LAYER}gate.bias", torch.ones(8), "is no part of a deepseek_v3 layer", ["run"]),
        (f"{LAYER}gate.weight", torch.ones(8, 64), "is F32 [8, 64], but the layer needs [8, 128]", ["inspect", "run"]),
        (f"{LAYER}gate.weight", torch.full((8, 128), torch.nan), "holds nan at element 0", ["run"]),
        (f"{LAYER}experts.8192.up_proj.bias", torch.ones(1), "is past the limit of 8192 experts", ["inspect", "run"]),
    ],
)
def test_a_bad_tensor(damaged, tmp_path, name, value, expected, commands):
    assert_refused(damaged({name: value}), tmp_path, f"'{name}' {expected}", commands)


def test_an_expert_of_another_width(damaged, tmp_path):
    folder = damaged({f"{UP}weight": torch.zeros(32, 64, dtype=torch.uint8), f"{UP}weight_scale": scales(32, 8)})
    expected = f"'{UP}weight' is U8 [32, 64] and so holds a weight of [32, 128], but the layer needs [64, 128]"
    assert_refused(folder, tmp_path, expected, ("inspect", "run"))


def test_a_layer_that_is_partly_quantized(damaged, tmp_path):
    folder = damaged({f"{UP}weight": torch.zeros(64, 128), f"{UP}weight_scale": None, f"{UP}weight_scale_2": None})
    assert_refused(folder, tmp_path, f"'{UP}weight' is F32 and", ["run"])


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"quant_method": "gptq"}, "'quant_method' is \"gptq\", but"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "'quant_algo' is \"W4A16_AWQ\", but"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, "is nvfp4 in the modelopt dialect, but"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "'group_size' is 32, but"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "in the modelopt dialect, but"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "'format' is \"pack-quantized\", but"),
        (
            {"quant_method": "compressed-tensors", "format": "mixed-precision", "transform_config": {"a": 1}},
            "rotated weights are not supported",
        ),
        ("nvfp4", "'quantization_config' is \"nvfp4\", but must be an object"),
    ],
)
def test_a_dialect_that_is_unknown_or_not_the_tensors(damaged, tmp_path, section, expected):
    assert_refused(damaged(config={"quantization_config": section}), tmp_path, expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "dbrx"),
        ("hidden_act", "mish"),
        ("hidden_size", 256),
        ("moe_intermediate_size", 32),
        ("n_routed_experts", 16),
        ("n_shared_experts", 1),
        ("n_shared_experts", 0),
        ("num_experts_per_tok", 0),
        ("num_experts_per_tok", 9),
        ("num_experts_per_tok", 2.5),
        ("num_experts_per_tok", "2"),
        ("n_group", 3),
        ("topk_group", 1),
        ("topk_group", 5),
        ("norm_topk_prob", "false"),
        ("routed_scaling_factor", float("inf")),
        ("scoring_func", "softmax"),
        ("topk_method", "greedy"),
        ("swiglu_limit", 10),
    ],
)
def test_an_option_that_cannot_be_honoured(damaged, tmp_path, key, value):
    assert_refused(damaged(config={key: value}), tmp_path, f"config.json: '{key}' is {json.dumps(value)}, but", ["run"])


@pytest.mark.parametrize("key", ["model_type", "num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"])
def test_a_missing_option_is_not_guessed(damaged, tmp_path, key):
    assert_refused(damaged(config={key: None}), tmp_path, f"routing needs its '{key}'", ["run"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'{\n"a": 1,\n}', "bad JSON at line 3"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b"[]", "is not a JSON object"),
        (b"null", "is not a JSON object"),
        ("{}".encode("utf-16"), "is UTF-16 text"),
        (LFS_POINTER, "is a Git LFS pointer"),
        (b"[" * 100_000, "JSON nested past the limit of 128"),
    ],
    ids=range(7),
)
def test_a_bad_config(damaged, tmp_path, text, expected):
    folder = damaged()
    (folder / "config.json").write_bytes(text)
    assert_refused(folder, tmp_path, f"config.json: {expected}")


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        ("absent.safetensors", "absent.safetensors: this shard is missing"),
        ("dangling.safetensors", "(it links to nowhere)"),
        ("shard.safetensors", "has no tensor 'x', though the index says so"),
        ("../outside.safetensors", "which is not a file inside the folder"),
        ("{scratch}/outside.safetensors", "which is not a file inside the folder"),
        ("shard.safetensors\0", "which is not a file inside the folder"),
    ],
)
def test_a_bad_index(damaged, tmp_path, shard, expected):
    folder = damaged()
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / "dangling.safetensors").symlink_to("nowhere")
    save_file({"x": torch.zeros(1)}, tmp_path / "outside.safetensors")
    index = {"weight_map": {"x": shard.format(scratch=tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, tmp_path, expected)


def test_bad_shards_without_an_index(damaged, tmp_path):
    folder = damaged()
    first = (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert_refused(folder, tmp_path, "model-00002-of-00002.safetensors: this shard is missing")
    shutil.copy(first, folder / "model-00002-of-00002.safetensors")
    assert_refused(folder, tmp_path, "is also in")


def test_paths_that_hold_no_model(quantized, tmp_path):
    assert_refused(tmp_path / "absent", tmp_path, "absent: No such file or directory")
    (tmp_path / "empty").mkdir()
    assert_refused(tmp_path / "empty", tmp_path, "holds no .safetensors file")
    assert "has no layer 2; its first is 0 and its last is 1" in refusal("run", quantized("llama"), "--layer", 2)


@pytest.mark.parametrize("expert", [8, -2, 2**32])
def test_an_expert_id_out_of_range(quantized, tmp_path, expert):
    routing = {"topk_ids": torch.tensor([[0, expert]]), "topk_weights": torch.ones(1, 2)}
    save_file({"hidden_states": seeded_states(1), **routing}, tmp_path / "in.safetensors")
    message = refusal("run", quantized("deepseek_v3"), "--input", tmp_path / "in.safetensors")
    assert f"'topk_ids' holds {expert}" in message


@pytest.mark.parametrize(
    "args",
    [
        ["polish"],
        ["inspect"],
        ["inspect", "a", "b"],
        ["quantize", "a", "b"],
        ["quantize", "a", "b", "--format", "int4"],
    ],
)
def test_wrong_usage(args):
    assert "see --help" in refusal(*args, status=2)


def test_an_error_is_a_json_document_too(tmp_path):
    result = attempt("inspect", tmp_path, "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"error": f"{tmp_path}: holds no .safetensors file"})
