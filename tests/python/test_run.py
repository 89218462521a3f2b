"""What `run` does with its flags and its input file."""

import json

import pytest
import torch
from command import TOLERANCE, attempt, blockscale, read_tensors, refusal, relative_error, run_layer, seeded_states
from safetensors.torch import load_file, save_file

EXPERTS = 12
STATES = seeded_states(tokens=4)
IDS = torch.tensor([[0, 11], [3, 3], [-1, 5], [-1, -1]], dtype=torch.int32)
WEIGHTS = torch.tensor([[0.5, 0.25], [1.0, -2.0], [float("nan"), 0.75], [1.0, 1.0]])
ROUTED = {"hidden_states": STATES, "topk_ids": IDS, "topk_weights": WEIGHTS}


@pytest.fixture(scope="module")
def checkpoint(quantized):
    return quantized("qwen3_moe")


@pytest.fixture(scope="module")
def routed_output(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dequantized") / "model"
    blockscale("dequantize", checkpoint, folder, "--dtype", "f32")
    tensors = read_tensors(folder)
    output = torch.zeros(STATES.shape, dtype=torch.float64)
    for token, choice in (IDS >= 0).nonzero().tolist():
        prefix = f"model.layers.0.mlp.experts.{IDS[token, choice]}"
        gate, up, down = (tensors[f"{prefix}.{name}_proj.weight"].double() for name in ("gate", "up", "down"))
        state = STATES[token].double()
        output[token] += WEIGHTS[token, choice] * (down @ (torch.nn.functional.silu(gate @ state) * (up @ state)))
    return output


def write_input(folder, **changes):
    path = folder / "input.safetensors"
    save_file({name: value for name, value in (ROUTED | changes).items() if value is not None}, path)
    return path


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_given_ids_replace_the_router(checkpoint, routed_output, tmp_path, target, ids_dtype):
    device, dtype = target
    routing = {"topk_ids": IDS.to(ids_dtype), "topk_weights": WEIGHTS}
    output = run_layer(checkpoint, tmp_path, STATES.to(dtype), device=device, **routing)
    assert relative_error(output, routed_output) < TOLERANCE[dtype]
    assert not output[3].any()


def test_f16_comes_back_as_f16(checkpoint, routed_output, tmp_path):
    output = run_layer(checkpoint, tmp_path, STATES.half(), topk_ids=IDS, topk_weights=WEIGHTS)
    assert relative_error(output, routed_output) < TOLERANCE[torch.float16]


def test_tokens_takes_the_first_of_the_input(checkpoint, routed_output, tmp_path):
    output = tmp_path / "output.safetensors"
    blockscale("run", checkpoint, "--input", write_input(tmp_path), "--output", output, "--tokens", 2)
    assert relative_error(load_file(output)["output"], routed_output[:2]) < TOLERANCE[torch.float32]
    assert "holds 4 tokens" in refusal("run", checkpoint, "--input", write_input(tmp_path), "--tokens", 5)


def test_no_tokens(checkpoint, tmp_path, target):
    device, dtype = target
    assert run_layer(checkpoint, tmp_path, STATES[:0].to(dtype), device=device).shape == (0, 128)


def test_no_experts(checkpoint, tmp_path, target):
    device, dtype = target
    routing = {"topk_ids": torch.full_like(IDS, -1), "topk_weights": WEIGHTS}
    assert not run_layer(checkpoint, tmp_path, STATES.to(dtype), device=device, **routing).any()


def test_a_nan_token_is_no_mismatch_and_spoils_only_its_row(checkpoint, tmp_path, target):
    device, dtype = target
    states = STATES.to(dtype, copy=True)
    clean = run_layer(checkpoint, tmp_path, states, device=device)
    states[1, 7] = float("nan")
    output = run_layer(checkpoint, tmp_path, states, device=device)
    assert output[1].isnan().all()
    assert relative_error(output[[0, 2, 3]], clean[[0, 2, 3]]) < TOLERANCE[dtype]


def test_a_mismatch_fails_and_writes_nothing(checkpoint, tmp_path):
    """These states overflow FP32 inside an expert, though the true answer is an ordinary number."""
    source = write_input(tmp_path, hidden_states=STATES * 1e25, topk_weights=WEIGHTS * 1e-30)
    result = attempt("run", checkpoint, "--input", source, "--output", tmp_path / "output.safetensors", "--json")
    assert result.returncode == 1
    assert "does not match the reference" in result.stderr
    assert json.loads(result.stdout)["ok"] is False
    assert list(tmp_path.iterdir()) == [source]


def test_report(checkpoint, tmp_path):
    report = blockscale("run", checkpoint, "--input", write_input(tmp_path), "--layer", 1)
    facts = {"layer": 1, "format": "nvfp4", "experts": EXPERTS, "top_k": 2, "tokens": 4, "experts_in_use": 4}
    assert {name: report[name] for name in facts} == facts
    assert report["weight_bytes"] == EXPERTS * 3 * 128 * 64 * 9 // 16
    assert report["kernel"].startswith("cpu_"), "F32 runs on the CPU, even beside a GPU"
    assert 0 < report["rel_error"] < report["tolerance"] == 1e-5
    assert (report["ok"], report["checked_tokens"]) == (True, 4)
    assert min(report["us"], report["floor_us"]) > 0


def test_text_names_the_kernel_the_floor_and_the_check(checkpoint):
    text = attempt("run", checkpoint, "--device", "cpu").stdout
    for phrase in ["16 x 128 bf16, seeded", "kernel   cpu_", "x the floor", "check    passed"]:
        assert phrase in text


def test_a_seeded_model_repeats_and_is_of_order_one(tmp_path):
    outputs = []
    for name in ["first", "second"]:
        report = blockscale("run", "--model", "gpt-oss-20b", "--tokens", 2, "--output", tmp_path / name)
        outputs.append(load_file(tmp_path / name)["output"])
    assert report["packed_bytes"] <= 1.02 * report["weight_bytes"]
    assert outputs[0].shape == (2, 2880)
    assert torch.equal(*outputs)
    assert 0.25 < outputs[0].float().std() < 4


def with_id(value, dtype=torch.int32):
    ids = IDS.to(dtype, copy=True)
    ids[2, 1] = value
    return {"topk_ids": ids}


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"hidden_states": None}, ["'hidden_states'"]),
        ({"hidden_states": STATES[:, :96].contiguous()}, ["'hidden_states'", "[4, 96]", "[tokens, 128]"]),
        ({"hidden_states": STATES[None]}, ["'hidden_states'", "[1, 4, 128]"]),
        ({"hidden_states": STATES.double()}, ["'hidden_states'", "F64"]),
        ({"hidden_states": STATES.int()}, ["'hidden_states'", "I32"]),
        ({"topk_weights": None}, ["'topk_ids' needs 'topk_weights'"]),
        ({"topk_ids": None}, ["'topk_weights' needs 'topk_ids'"]),
        ({"topk_ids": IDS.float()}, ["'topk_ids'", "F32"]),
        ({"topk_ids": IDS[:3]}, ["'topk_ids'", "[3, 2]", "[4, k]"]),
        ({"topk_ids": IDS.flatten()}, ["'topk_ids'", "[8]"]),
        ({"topk_ids": IDS.new_zeros(4, 65), "topk_weights": torch.ones(4, 65)}, ["'topk_ids'", "65", "64"]),
        ({"topk_weights": WEIGHTS.bfloat16()}, ["'topk_weights'", "BF16"]),
        ({"topk_weights": torch.ones(4, 3)}, ["'topk_weights'", "[4, 3]", "[4, 2]"]),
        (with_id(EXPERTS), ["'topk_ids' holds 12 at [2, 1]", "0 to 11"]),
        (with_id(-2), ["'topk_ids' holds -2"]),
        (with_id(2**32 + 1, torch.int64), ["'topk_ids' holds 4294967297"]),
    ],
)
def test_bad_input_is_named_and_leaves_the_output_alone(checkpoint, tmp_path, changes, phrases):
    source = write_input(tmp_path, **changes)
    output = tmp_path / "output.safetensors"
    output.write_text("precious")
    sentence = refusal("run", checkpoint, "--input", source, "--output", output)
    for phrase in [source.name, *phrases]:
        assert phrase in sentence
    assert output.read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_missing_and_truncated_input(checkpoint, tmp_path):
    assert "absent" in refusal("run", checkpoint, "--input", tmp_path / "absent")
    source = write_input(tmp_path)
    source.write_bytes(source.read_bytes()[:-1])
    assert source.name in refusal("run", checkpoint, "--input", source)


def test_never_writes_over_what_it_reads(checkpoint, tmp_path):
    source = write_input(tmp_path)
    (tmp_path / "alias").symlink_to(source)
    for victim in [source, tmp_path / "alias", next(checkpoint.glob("*.safetensors")), checkpoint / "config.json"]:
        before = victim.read_bytes()
        assert victim.name in refusal("run", checkpoint, "--input", source, "--output", victim)
        assert victim.read_bytes() == before


def test_output_that_cannot_be_written(checkpoint, tmp_path):
    assert "absent" in refusal("run", checkpoint, "--output", tmp_path / "absent" / "output.safetensors")
    assert tmp_path.name in refusal("run", checkpoint, "--output", tmp_path)


def test_devices_that_cannot_run_it(checkpoint, tmp_path):
    assert "F32, which only the CPU" in refusal("run", checkpoint, "--input", write_input(tmp_path), "--device", "cuda")
    assert "no GPU 99" in refusal("run", checkpoint, "--device", "cuda:99")


def test_a_failure_is_one_json_document_too(checkpoint):
    result = attempt("run", checkpoint, "--layer", 7, "--json")
    assert result.returncode == 1
    assert "7" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ([], "CHECKPOINT"),
        (["folder", "--model", "qwen3-30b"], "--model"),
        (["--model", "gpt-5"], "gpt-oss-20b"),
        (["--model", "qwen3-30b", "--layer", 0], "--layer"),
        (["folder", "--tokens", -1], "--tokens"),
        (["folder", "--tokens", 2**24 + 1], "16777216"),
        (["folder", "--device", "gpu"], "--device"),
        (["folder", "--device", "cuda:"], "--device"),
        (["folder", "--device", "cuda:1x"], "--device"),
    ],
)
def test_wrong_usage(flags, phrase):
    assert phrase in refusal("run", *flags, status=2)
