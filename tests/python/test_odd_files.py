"""Files as people really have them give the same result as clean ones."""

import json
import random

import pytest
import torch
from command import (
    attempt,
    blockscale,
    read_config,
    read_tensors,
    refusal,
    relative_error,
    run_layer,
    seeded_states,
    write_model,
)
from raw_files import read_entries, write_entries
from safetensors.torch import save_file


def vary_tensors(entries, chance):
    varied = {}
    for name, (dtype, shape, data) in entries.items():
        if name.endswith(("scale_2", "global_scale")):
            shape = chance.choice([[], [1]])
        elif name.endswith("weight_scale"):
            dtype = chance.choice(["U8", "F8_E4M3" if dtype == "F8_E4M3" else "F8_E8M0"])
        elif dtype == "U8" and chance.random() < 0.5:
            dtype, shape = "F4", [shape[0], 2 * shape[1]]
        varied[name] = (dtype, shape, data)
        if name.endswith("global_scale") and chance.random() < 0.5:
            varied[name.replace("weight_global", "input_global")] = (dtype, shape, data)
    varied['größe "quoted"\n'] = ("FROM_THE_FUTURE", [7], b"abc")
    varied["empty"] = ("F32", [0, 3], b"")
    return varied


def vary_config(folder, config, chance):
    config = config | {"time_step_limit": [0.0, float("inf")], "note": "naïve"}
    if config["quantization_config"]["quant_method"] == "modelopt" and chance.random() < 0.5:
        section = {"quant_algo": config.pop("quantization_config")["quant_algo"], "exclude_modules": ["*mlp.gate"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    if chance.random() < 0.5:
        config = {"model_type": "wrapper", "hidden_size": 7, "text_config": config}
    text = json.dumps(config, indent=chance.choice([None, 2, "\t"]), ensure_ascii=chance.random() < 0.5)
    encoding, newline = chance.choice(["utf-8", "utf-8-sig"]), chance.choice(["\n", "\r\n"])
    (folder / "config.json").write_text(text, encoding=encoding, newline=newline)


def scatter(folder, blobs, entries, chance):
    """Into shards at random, which are links as in the Hugging Face cache."""
    names = list(entries)
    chance.shuffle(names)
    count = chance.randint(1, 4)
    weight_map = {}
    for shard in range(count):
        file_name = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        write_entries(blobs / str(shard), {name: entries[name] for name in names[shard::count]}, chance.randrange(9))
        (folder / file_name).symlink_to(f"../{blobs.name}/{shard}")
        weight_map |= dict.fromkeys(names[shard::count], file_name)
    if chance.random() < 0.7:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("seed", range(12))
def test_oddities_in_any_combination_change_no_bit(quantized, tmp_path, seed):
    chance = random.Random(seed)
    family = ["qwen3_moe", "deepseek_v3", "gpt_oss"][seed % 3]
    clean = quantized(family, ["modelopt", "compressed-tensors"][seed % 2], ["nvfp4", "mxfp4"][seed // 6])
    folder, blobs = tmp_path / "mon modèle (1)", tmp_path / "blobs"
    folder.mkdir()
    blobs.mkdir()
    scatter(folder, blobs, vary_tensors(read_entries(clean / "model.safetensors"), chance), chance)
    vary_config(folder, read_config(clean), chance)
    states = seeded_states()
    assert torch.equal(run_layer(folder, tmp_path, states), run_layer(clean, tmp_path, states))
    assert blockscale("inspect", folder)["family"] == family
    assert blockscale("verify", folder, "--against", clean)["against"]["rel_error"] == 0
    blockscale("dequantize", folder, tmp_path / "out.safetensors")
    assert read_entries(tmp_path / "out.safetensors")['größe "quoted"\n'] == ("FROM_THE_FUTURE", [7], b"abc")


@pytest.mark.parametrize(("family", "dialect"), [("deepseek_v3", "modelopt"), ("gpt_oss", "compressed-tensors")])
def test_every_tensor_of_a_layer_has_its_part_in_the_result(quantized, damaged, tmp_path, family, dialect):
    tensors, states = read_tensors(quantized(family, dialect)), seeded_states()
    want = run_layer(quantized(family, dialect), tmp_path, states, "--layer", 1)
    names = [name for name in tensors if "layers.1.mlp." in name and (".experts." not in name or ".experts.3." in name)]
    assert len(names) > 12
    for name in names:
        changed = tensors[name].roll(1, -1) if tensors[name].numel() > 1 else 2 * tensors[name]
        folder = damaged({name: changed}, family=family, dialect=dialect)
        assert relative_error(run_layer(folder, tmp_path, states, "--layer", 1), want) > 1e-3, name


def test_layers_may_differ_in_format_and_a_vision_tower_is_passed_over(plain, quantized, tmp_path):
    parts = {"layers.0.": quantized("llama"), "layers.1.": quantized("llama", "modelopt", "mxfp8")}
    tensors = {
        name: value for key, folder in parts.items() for name, value in read_tensors(folder).items() if key in name
    }
    for name, value in read_tensors(plain("llama")).items():
        if "layers.0.mlp" in name:
            tensors[name.replace("layers.0", "layers.10")] = value
            tensors[name.replace("model.layers", "visual.blocks")] = value.clone()
    tensors["lm_head.weight"] = torch.zeros(64, 128).to(torch.float8_e5m2)
    tensors["lm_head.weight_scale"] = torch.tensor(1.0)
    config = read_config(plain("llama")) | {"quantization_config": {"quant_algo": "MIXED_PRECISION"}}
    folder = write_model(tmp_path / "model", tensors, config)

    report = blockscale("inspect", folder)
    assert [(row["layer"], row["format"]) for row in report["layers"]] == [(0, "nvfp4"), (1, "mxfp8"), (10, None)]
    assert report["unsupported_weights"] == 1
    states = seeded_states()
    for number, source in enumerate(parts.values()):
        got, want = (run_layer(model, tmp_path, states, "--layer", number) for model in (folder, source))
        assert torch.equal(got, want)
    assert "'model.layers.10.mlp.gate_proj.weight' is BF16, not block-scaled" in refusal("run", folder, "--layer", 10)
    assert "'lm_head.weight' is F8_E5M2" in refusal("dequantize", folder, tmp_path / "out")


@pytest.mark.parametrize("prefix", ["model.layers.0.mlp.", "mlp.", ""])
def test_a_dense_layer_without_a_config_needs_only_its_activation(quantized, tmp_path, prefix):
    folder, old = quantized("llama"), "model.layers.0.mlp."
    tensors = {name.replace(old, prefix): value for name, value in read_tensors(folder).items() if old in name}
    save_file(tensors, tmp_path / "bare.safetensors")
    states = seeded_states()
    bare, want = tmp_path / "bare.safetensors", run_layer(folder, tmp_path, states)
    assert "there is no such file, so the activation is unknown" in refusal("run", bare)
    assert torch.equal(run_layer(bare, tmp_path, states, "--hidden-act", "silu"), want)
    assert not torch.equal(run_layer(bare, tmp_path, states, "--hidden-act", "gelu_tanh"), want)
    assert "but this model's activation is silu" in refusal("run", folder, "--hidden-act", "gelu_tanh")


@pytest.mark.parametrize(
    ("family", "flags", "missing"),
    [("qwen3_moe", ["--hidden-act", "silu"], "model_type"), ("gpt_oss", [], "num_experts_per_tok")],
)
def test_experts_without_a_config_run_only_on_given_routing(quantized, tmp_path, family, flags, missing):
    folder, bare = quantized(family), tmp_path / "bare.safetensors"
    save_file(read_tensors(folder), bare)
    assert f"config.json: there is no such file, and routing needs its '{missing}'" in refusal("run", bare, *flags)
    states = seeded_states(2)
    routing = {"topk_ids": torch.tensor([[5, -1], [2, 2]]), "topk_weights": torch.tensor([[0.5, 9], [0.25, 1]])}
    want = run_layer(folder, tmp_path, states, **routing)
    assert torch.equal(run_layer(bare, tmp_path, states, *flags, **routing), want)


def test_a_name_cannot_drive_the_terminal(quantized, tmp_path):
    source = quantized("llama")
    tensors = read_tensors(source) | {"model.layers.0.mlp.\x1b[2J\n\x9b": torch.zeros(1)}
    folder = write_model(tmp_path / "model", tensors, read_config(source))
    for text in (attempt("inspect", folder).stdout, attempt("verify", folder).stdout, refusal("run", folder)):
        assert r"mlp.\x1b[2J\x0a\x9b'" in text
