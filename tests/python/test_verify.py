"""verify: a sound checkpoint passes, each kind of fault is named, and the errors against an original are true."""

import json

import pytest
import torch
from command import attempt, blockscale, read_config, read_tensors, refusal, relative_error, write_model
from models import FAMILIES

LAYER = "model.layers.1.mlp."
UP = f"{LAYER}experts.7.up_proj."
QUERY = "model.layers.0.self_attn.q_a_proj."


def verdict(*args):
    result = attempt("verify", *args, "--device", "cpu", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == ((1, False) if report["faults"] else (0, True))
    assert report["faults"][0] in result.stderr if report["faults"] else result.stderr == ""
    return report


def with_byte(tensor, where, byte):
    changed = tensor.clone()
    changed.view(torch.uint8)[where] = byte
    return changed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_model_passes(quantized, family, device):
    report = blockscale("verify", quantized(family), "--device", device)
    assert (report["ok"], report["faults"], report["warnings"], report["against"]) == (True, [], [], None)
    assert report["weights"] == blockscale("inspect", quantized(family))["formats"]["nvfp4"]["weights"]
    assert [(row["layer"], row["ok"], 0 < row["rel_error"] < 1e-2) for row in report["layers"]] == [
        (0, True, True),
        (1, True, True),
    ]


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        (f"{UP}weight_scale", lambda old: with_byte(old, (5, 1), 0x7F), "holds a NaN in row 5"),
        (f"{UP}weight_scale", lambda old: with_byte(old, (63, 7), 0), "not zero in 1 block, first in row 63"),
        (f"{UP}weight_scale", lambda old: with_byte(old, 2, 0xB8), "negative scale in 8 blocks, first in row 2"),
        (f"{UP}weight_scale", lambda old: old[:, :7].contiguous(), "is F8_E4M3 [64, 7], but"),
        (f"{UP}weight_scale", lambda old: old.bfloat16(), "is BF16 [64, 8], which is none of"),
        (f"{UP}weight_scale", lambda _: None, "is missing"),
        (f"{UP}weight_scale_2", lambda _: torch.tensor(0.0), "is 0, but must be finite and above 0"),
        (f"{UP}weight_scale_2", lambda _: torch.tensor(torch.nan), "is nan, but must be finite and above 0"),
        (f"{UP}input_scale", lambda _: torch.tensor(0.0), "is 0, but must be finite and above 0"),
        (f"{QUERY}weight_scale", lambda old: with_byte(old, 0, 0x7F), "holds a NaN in row 0"),
        (f"{LAYER}gate.weight", lambda _: None, "is missing"),
        (f"{LAYER}gate.weight", lambda old: old / 0, "inf at element 0"),
        ("model.norm.weight", lambda old: old.index_fill(0, torch.tensor(9), torch.nan), "holds nan at element 9"),
    ],
)
def test_a_bad_tensor_is_one_fault(quantized, damaged, name, change, expected):
    (fault,) = verdict(damaged({name: change(read_tensors(quantized("deepseek_v3")).get(name))}))["faults"]
    assert f"'{name}'" in fault
    assert expected in fault


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_routed_experts": 16}, "'n_routed_experts' is 16, but"),
        ({"num_experts_per_tok": 9}, "'num_experts_per_tok' is 9, but"),
        ({"quantization_config": {"quant_algo": "MXFP4"}}, "says 'quant_algo' is MXFP4"),
        ({"quantization_config": {"quant_algo": "NVFP4", "ignore": [UP[:-1]]}}, f"lists '{UP[:-1]}' as not quantized"),
        ({"quantization_config": {"quant_algo": "NVFP4", "ignore": ["*.0.self_attn*"]}}, "as not quantized"),
    ],
)
def test_a_config_that_disagrees(damaged, config, expected):
    assert expected in verdict(damaged(config=config))["faults"][0]


def test_one_fault_hides_neither_another_nor_the_other_layers(damaged):
    report = verdict(damaged({f"{UP}weight_scale": None, f"{QUERY}weight_scale_2": torch.tensor(-1.0)}))
    assert len(report["faults"]) == 2
    assert [layer["ok"] for layer in report["layers"]] == [True, None]


def test_a_missing_shard_is_a_fault_and_a_wrong_path_an_error(damaged, plain, tmp_path):
    folder = damaged()
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert verdict(folder)["faults"] == [f"{folder}/model-00002-of-00002.safetensors: this shard is missing"]
    assert verdict(plain("llama"))["faults"] == [f"{plain('llama')}: holds no block-scaled weight"]
    assert "No such file" in refusal("verify", tmp_path / "absent")


@pytest.mark.parametrize("expert", [0, 11])
def test_every_expert_is_run(quantized, damaged, expert):
    """Each of these weights is finite, and only their product is not."""
    names = [f"{LAYER}experts.{expert}.{part}_proj.weight_scale_2" for part in ("gate", "up")]
    folder = damaged({name: torch.tensor(1e20) for name in names}, {"num_experts_per_tok": 1}, "qwen3_moe")
    report = verdict(folder)
    assert report["faults"] == [f"{folder}: layer 1 gives NaN or infinity for ordinary input"]
    assert "is its global scale inverted?" in report["warnings"][0]


@pytest.mark.parametrize(
    ("suffix", "where", "byte", "kind", "expected"),
    [
        ("", (3, 40), 0x7F, "faults", "decodes to NaN or infinity in 1 block, first in row 3"),
        ("_scale", (3, 1), 254, "faults", "decodes to NaN or infinity in 1 block, first in row 3"),
        ("_scale", (3, 1), 255, "faults", "holds a NaN in row 3"),
        ("_scale", slice(None), 0, "faults", "zero scale over codes that are not zero in 384 blocks"),
        ("_scale", (3, 1), 0, "warnings", "zero scale over codes that are not zero in 1 block"),
    ],
)
def test_mx_bytes(quantized, tmp_path, suffix, where, byte, kind, expected):
    source, name = quantized("llama", "modelopt", "mxfp8"), f"{LAYER}up_proj.weight{suffix}"
    tensors = read_tensors(source)
    tensors[name] = with_byte(tensors[name], where, byte)
    report = verdict(write_model(tmp_path / "model", tensors, read_config(source)))
    assert len(report["faults"] + report["warnings"]) == 1
    assert expected in report[kind][0]


def test_a_zero_scale_over_zeros_is_sound(quantized, damaged):
    tensors = read_tensors(quantized("deepseek_v3"))
    zeros = {f"{UP}weight": 0x88, f"{UP}weight_scale": 0}
    report = verdict(damaged({name: with_byte(tensors[name], 4, byte) for name, byte in zeros.items()}))
    assert report["faults"] + report["warnings"] == []


@pytest.mark.parametrize(
    ("config", "expected", "ran"),
    [
        ({"scoring_func": "softmax"}, "not checked: ", ["layer", "layer"]),
        ({"hidden_act": "mish"}, "not checked: ", ["gemms", "gemms"]),
        ({"num_hidden_layers": 3}, "a feed-forward layer for only 2", ["layer", "layer"]),
    ],
)
def test_what_may_be_meant_is_a_warning(damaged, config, expected, ran):
    report = verdict(damaged(config=config))
    assert (report["ok"], [layer["checked_as"] for layer in report["layers"]]) == (True, ran)
    assert all(layer["ok"] and 0 < layer["rel_error"] < 1e-2 for layer in report["layers"])
    (warning,) = report["warnings"]
    assert expected in warning


def test_the_errors_against_the_original_are_the_true_ones(plain, quantized, tmp_path):
    blockscale("dequantize", quantized("qwen3_moe"), tmp_path / "back", "--dtype", "f32")
    got, want = read_tensors(tmp_path / "back"), read_tensors(plain("qwen3_moe"))

    def error(part):
        names = [name for name in want if part in name and "proj" in name]
        return pytest.approx(relative_error(*(torch.cat([side[n].flatten() for n in names]) for side in (got, want))))

    against = verdict(quantized("qwen3_moe"), "--against", plain("qwen3_moe"))["against"]
    assert against["rel_error"] == error("")
    assert {row["layer"]: row["rel_error"] for row in against["layers"]} == {n: error(f".{n}.mlp") for n in (0, 1)}
    assert {row["name"]: row["rel_error"] for row in against["weights"]} == {n: error(n) for n in want if "proj" in n}
    for rows in (against["layers"], against["weights"]):
        assert rows == sorted(rows, key=lambda row: -row["rel_error"])


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_experts_are_paired_with_the_originals_stacks(plain, quantized, family):
    report = verdict(quantized(family), "--against", plain(family))
    assert len(report["against"]["weights"]) == report["weights"]
    assert all(0.08 < row["rel_error"] < 0.11 for row in report["against"]["weights"])


def test_only_the_original_shows_changed_codes(plain, quantized, damaged):
    codes = read_tensors(quantized("deepseek_v3"))[f"{UP}weight"]
    folder = damaged({f"{UP}weight": codes << 4 | codes >> 4})
    assert "has no checksum" in attempt("verify", folder).stdout
    report = verdict(folder, "--against", plain("deepseek_v3"))
    assert (report["against"]["layers"][0]["layer"], report["against"]["weights"][0]["name"]) == (1, f"{UP}weight")
    assert [f"'{UP}weight' is 1.4" in fault for fault in report["faults"]] == [True]
    assert f"\nFAULT     {report['faults'][0]}\n" in attempt("verify", folder, "--against", plain("deepseek_v3")).stdout


def test_an_original_that_is_another_model(plain, quantized, tmp_path):
    other = write_model(tmp_path / "other", {"a.weight": torch.ones(2, 32)})
    assert "is it the same model?" in refusal("verify", quantized("llama"), "--against", other)
    name = "model.layers.0.self_attn.q_proj.weight"
    narrow = write_model(tmp_path / "narrow", read_tensors(plain("llama")) | {name: torch.ones(2, 32)})
    assert "holds one of [2, 32]" in verdict(quantized("llama"), "--against", narrow)["faults"][0]


@pytest.mark.parametrize(
    "modules", [("mlp.gate_up_proj", "mlp.down_proj"), ("mixer.up_proj", "mixer.down_proj"), ("fc1", "fc2")], ids=str
)
def test_another_kind_of_mlp_is_sound_and_checked_as_gemms(tmp_path, modules):
    tensors = {f"layers.{n}.{module}.weight": torch.randn(64, 64) for n in (0, 1) for module in modules}
    source = write_model(tmp_path / "in", tensors, {"model_type": "any", "hidden_act": "silu"})
    blockscale("quantize", source, model := tmp_path / "q", "--format=nvfp4")
    assert all(layer["cannot_run"] for layer in blockscale("inspect", model)["layers"])
    report = verdict(model)
    assert [(row["layer"], row["checked_as"], row["ok"]) for row in report["layers"]] == [
        (0, "gemms", True),
        (1, "gemms", True),
    ]
    assert (report["ok"], report["gemms"]["weights"]) == (True, 4)
    assert "4 weights outside the layers that were run, each as a GEMM" in attempt("verify", model).stdout


def test_a_matrix_that_only_one_layer_lacks_is_a_fault_in_any_family(quantized, damaged):
    names = [name for name in read_tensors(quantized("llama")) if name.startswith(f"{LAYER}gate_proj.")]
    (fault,) = verdict(damaged(dict.fromkeys(names), {"model_type": "any"}, "llama"))["faults"]
    assert f"'{LAYER}gate_proj.weight' is missing" in fault
    names = [name for name in read_tensors(quantized("deepseek_v3")) if name.startswith(UP)]
    (fault,) = verdict(damaged(dict.fromkeys(names), {"model_type": "any"}))["faults"]
    assert f"'{UP}weight' is missing" in fault


def test_weights_outside_the_feed_forward_layers_are_run(damaged):
    """Each value is finite, and only their sums are not."""
    huge = {"weight": torch.full((8, 2048), 0x77, dtype=torch.uint8), "weight_scale_2": torch.tensor(5e37)}
    huge["weight_scale"] = torch.ones(8, 256).to(torch.float8_e4m3fn)
    folder = damaged({f"extra.{name}": value for name, value in huge.items()})
    assert verdict(folder)["faults"] == [f"{folder}: 'extra.weight' gives NaN or infinity for ordinary input"]


@pytest.mark.parametrize(
    ("entry", "is_listed"),
    [("other", False), (r"re:.*\.1\.self_attn", False), (r"re:.*\.\d+\.self_attn", True), ("*q_a_proj", True)],
)
def test_a_plain_layer_that_the_config_calls_quantized(plain, damaged, entry, is_listed):
    tensors = dict.fromkeys([f"{QUERY}weight_scale", f"{QUERY}weight_scale_2"])
    tensors[f"{QUERY}weight"] = read_tensors(plain("deepseek_v3"))[f"{QUERY}weight"]
    warnings = verdict(damaged(tensors, {"quantization_config": {"quant_algo": "NVFP4", "ignore": [entry]}}))[
        "warnings"
    ]
    assert [f"'{QUERY[:-1]}' is not quantized, but" in warning for warning in warnings] == [True] * (not is_listed)
