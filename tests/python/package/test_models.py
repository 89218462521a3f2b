"""Tiny models of every family, loaded packed, against the same weights in plain transformers."""

import copy
import json
import shutil
import warnings

import blockscale
import huggingface_hub
import pytest
import torch
import transformers
from command import blockscale as command
from command import read_config, read_tensors, write_model
from models import COMMON, tiny_model
from plain_models import TOKENS, assert_same_logits, assert_same_tensors, dequantized, load_plain

PACKED = (blockscale.QuantLinear, blockscale.MoE)
OURS = [
    ("gpt_oss", "modelopt", "mxfp4"),
    ("qwen3_moe", "compressed-tensors", "nvfp4"),
    ("mixtral", "modelopt", "nvfp4"),
    ("deepseek_v3", "compressed-tensors", "mxfp4"),
    ("granitemoe", "modelopt", "mxfp8"),
    ("llama", "compressed-tensors", "mxfp8"),
]


def plain_matrices(model):
    names = [name for name, weight in model.named_parameters() if weight.dim() > 1]
    return [name for name in names if not any(word in name for word in ("embed", "lm_head", "router", ".gate."))]


def read_configs(folder, without):
    """config.json and any hf_quant_config.json, less those entries of their lists."""

    def prune(item):
        return item | {key: sorted(set(item[key]) - without) for key in item.keys() & {"ignore", "exclude_modules"}}

    paths = (folder / name for name in ("config.json", "hf_quant_config.json"))
    return [json.loads(path.read_text(), object_hook=prune) for path in paths if path.exists()]


def assert_same_files(got, want, aliases=frozenset()):
    assert_same_tensors(read_tensors(got), read_tensors(want))
    assert read_configs(got, aliases) == read_configs(want, set())


@pytest.mark.parametrize("case", OURS, ids="-".join)
def test_a_loaded_model_matches_plain_pytorch_and_generates(quantized, tmp_path, case, target):
    device, dtype = target
    model, plain = (
        blockscale.from_pretrained(quantized(*case), device=device, dtype=dtype),
        dequantized(quantized(*case), tmp_path),
    )
    assert type(model) is type(plain)
    assert plain_matrices(model) == []
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_same_logits(model, plain)

    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    prompt = TOKENS[:1, :6].clamp(min=1)
    text = model.generate(prompt.to(device), **options).cpu()
    assert text.shape == (1, 10)
    assert dtype != torch.float32 or torch.equal(text, plain.generate(prompt, **options))


@pytest.mark.parametrize(
    "case",
    [
        ("gpt_oss", "gpt-oss", "mxfp4"),
        ("gpt_oss", "modelopt", "nvfp4"),
        ("qwen3_moe", "modelopt", "nvfp4"),
        ("mixtral", "compressed-tensors", "nvfp4"),
        ("deepseek_v3", "modelopt", "mxfp4"),
    ],
    ids="-".join,
)
def test_a_producers_checkpoint_loads_and_is_saved_as_it_was(exported, tmp_path, case):
    import producers

    folder = exported(*case)
    plain = load_plain(producers.decode(folder), read_config(folder), tmp_path / "plain")
    model = blockscale.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", folder)
    assert_same_logits(blockscale.from_pretrained(folder, dtype="float32"), plain)


@pytest.mark.filterwarnings("ignore:.*leave the dialect to its default")
@pytest.mark.parametrize("case", OURS, ids="-".join)
def test_quantize_model_saves_what_the_command_writes(plain, quantized, tmp_path, case, device):
    family, dialect, format = case
    model = transformers.AutoModelForCausalLM.from_pretrained(plain(family)).to(device)
    assert blockscale.quantize_model(model, format, dialect=dialect) is model
    assert plain_matrices(model) == []
    model.save_pretrained(tmp_path / "saved")
    # Only Python knows the modules' names in memory, which it lists too.
    stored = {name.rpartition(".")[0] for name in read_tensors(tmp_path / "saved")}
    assert_same_files(tmp_path / "saved", quantized(*case), dict(model.named_modules()).keys() - stored)


@pytest.mark.parametrize(
    ("family", "format", "dialect", "words"),
    [
        ("qwen3_moe", "nvfp4", "compressed-tensors", "drops the global scales"),
        ("granitemoe", "mxfp4", "compressed-tensors", "only as stacks"),
        ("llama", "mxfp8", "modelopt", "without its scales"),
    ],
)
def test_saving_warns_only_of_a_named_dialect_that_a_loader_misreads(tmp_path, family, format, dialect, words):
    with pytest.warns(UserWarning, match=words) as caught:
        blockscale.quantize_model(tiny_model(family), format, dialect=dialect).save_pretrained(tmp_path)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        blockscale.quantize_model(tiny_model(family), format).save_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), ("llama", "nvfp4"), ("qwen3_moe", "mxfp4")])
def test_the_producers_loaders_read_what_is_saved(tmp_path, family, format):
    model = blockscale.quantize_model(tiny_model(family), format)
    model.save_pretrained(tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not any(isinstance(module, PACKED) for module in theirs.modules())
    assert_same_logits(model, theirs)
    assert command("verify", tmp_path, "--device", "cpu")


def test_a_model_moves_copies_and_takes_new_weights(quantized, tmp_path, device):
    folder = quantized("mixtral")
    model, plain = blockscale.from_pretrained(folder, dtype=torch.float32), dequantized(folder, tmp_path)
    other = blockscale.quantize_model(tiny_model("mixtral"), "nvfp4", dialect="modelopt")
    for module in other.modules():
        if isinstance(module, blockscale.MoE):
            module.set_weights(module.get_weights()[0][::-1])
    other.to(device).load_state_dict(model.state_dict())
    assert_same_logits(other, plain)
    assert_same_logits(copy.deepcopy(model).to(device, torch.float16), plain)


def test_gradients_reach_the_embeddings_and_the_routers(quantized, tmp_path):
    folder = quantized("deepseek_v3")
    models = blockscale.from_pretrained(folder, dtype=torch.float32), dequantized(folder, tmp_path)
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    for name, weight in models[0].named_parameters():
        want = models[1].get_parameter(name).grad
        assert (weight.grad - want).norm() < 1e-4 * want.norm(), name


def test_a_whole_model_compiles_as_one_graph(quantized, tmp_path):
    folder = quantized("qwen3_moe")
    model = blockscale.from_pretrained(folder, dtype=torch.float32)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_logits(model, dequantized(folder, tmp_path))


def test_a_device_map_is_followed(quantized, tmp_path):
    model = blockscale.from_pretrained(quantized("mixtral"), device_map={"": "cpu"}, dtype=torch.float32)
    assert_same_logits(model, dequantized(quantized("mixtral"), tmp_path))


def test_a_packed_layer_that_is_to_be_offloaded_stays_with_a_warning(quantized, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offloaded"}
    with pytest.warns(UserWarning, match=r"offloads 7 quantized layers, such as model\.layers\.1\."):
        model = blockscale.from_pretrained(quantized("llama"), dtype=torch.float32, **options)
    assert_same_logits(model, dequantized(quantized("llama"), tmp_path))


def as_fp8(weight, tile):
    """The tensors of an FP8 layer with one scale for each tile, and the values that they stand for."""
    height, width = (side or length for side, length in zip(tile, weight.shape, strict=True))
    scale = torch.nn.functional.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[0] / 448
    spread = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scale.squeeze() if tile == (0, 0) else scale, codes.float() * spread


def test_fp8_and_bf16_layers_mix_in(plain, quantized, tmp_path, target):
    """Layer 0's attention and layer 1's experts are FP8; layer 1's attention is BF16; the rest is NVFP4."""
    folder, source = quantized("qwen3_moe"), read_tensors(plain("qwen3_moe"))
    command("dequantize", folder, tmp_path / "decoded", "--dtype", "f32")
    tensors, values = read_tensors(folder), read_tensors(tmp_path / "decoded")
    tiles = {"q_proj": (0, 0), "k_proj": (1, 0), "v_proj": (128, 128), "o_proj": (32, 64)}
    for name in [name for name in source if name.endswith("_proj.weight") and "layers.0.mlp" not in name]:
        del tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]
        tensors[name] = values[name] = source[name]
        if "layers.1.self_attn" not in name:
            tile = tiles.get(name.split(".")[-2], (0, 0))
            scale = "scale_inv" if "v_proj" in name or "down_proj" in name else "scale"
            tensors[name], tensors[f"{name}_{scale}"], values[name] = as_fp8(source[name], tile)
    config = read_config(folder) | {
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    }
    mixed = write_model(tmp_path / "mixed", tensors, config)

    model = blockscale.from_pretrained(mixed, dtype=torch.float32).to(*target)
    model.load_state_dict(model.state_dict())
    assert_same_logits(model, load_plain(values, config, tmp_path / "plain"))
    blockscale.from_pretrained(mixed).save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", mixed)


def test_a_quantized_embedding_is_decoded(quantized, tmp_path):
    tensors, name = read_tensors(quantized("llama", "modelopt", "mxfp4")), "model.embed_tokens.weight"
    embedding = blockscale.quantize(tensors[name], "mxfp4")
    tensors |= {name: embedding.codes, f"{name}_scale": embedding.scales}
    folder = write_model(tmp_path / "model", tensors, read_config(quantized("llama", "modelopt", "mxfp4")))
    assert_same_logits(blockscale.from_pretrained(folder, dtype=torch.float32), dequantized(folder, tmp_path))


EXPERT = "model.layers.1.mlp.experts.3.up_proj"
WHOLE_EXPERT = dict.fromkeys(f"{EXPERT}.weight{suffix}" for suffix in ("", "_scale", "_scale_2"))


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({f"{EXPERT}.weight_scale": None}, None, f"{EXPERT}.weight_scale"),
        (WHOLE_EXPERT, None, f"{EXPERT}.weight is missing"),
        (WHOLE_EXPERT | {f"{EXPERT}.weight": torch.ones(64, 128)}, None, f"{EXPERT}.weight is not quantized"),
        ({f"{EXPERT}.weight_scale": torch.full((64, 8), torch.nan).to(torch.float8_e4m3fn)}, None, "holds a NaN"),
        ({f"{EXPERT}.pre_quant_scale": torch.ones(128)}, None, "pre_quant_scale' is not supported"),
        ({f"{EXPERT}.bias": torch.ones(64)}, None, f"has {EXPERT}.bias"),
        ({"model.norm.weight": None}, None, "no tensor for model.norm.weight"),
        ({"model.norm.weight": torch.ones(1)}, None, r"model.norm.weight is \[1\]"),
        (None, {"n_routed_experts": 4}, "more than the 4 experts"),
        (None, {"moe_intermediate_size": 32}, r"is \[64, 128\], but the model's config needs \[32, 128\]"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damaged, tensors, config, words):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        blockscale.from_pretrained(damaged(tensors, config))


def test_a_bad_argument_is_named(plain, quantized, tmp_path):
    for folder, options, words in [
        (tmp_path / "none", {}, "no folder"),
        (plain("llama"), {}, "is not quantized"),
        (quantized("llama"), {"dtype": "int8"}, "dtype is torch.int8"),
        (quantized("llama"), {"parallel": "data"}, "parallel is 'data'"),
        (quantized("llama"), {"parallel": "tensor"}, "torch.distributed is not initialized"),
    ]:
        with pytest.raises((ValueError, OSError, RuntimeError), match=words):
            blockscale.from_pretrained(folder, **options)


def test_quantize_model_changes_nothing_unless_it_can_finish():
    model = tiny_model("llama")
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[3, 4] = torch.nan
    for format, options, words in [
        ("nvfp4", {}, "layers.1.mlp.down_proj.weight holds a NaN"),
        ("int4", {}, "format is 'int4'"),
        ("mxfp4", {"dialect": "gpt-oss"}, "but the model is llama"),
        ("mxfp4", {"ignore": "*"}, "no nn.Linear or experts"),
    ]:
        with pytest.raises(ValueError, match=words):
            blockscale.quantize_model(model, format, **options)
    assert not any(isinstance(module, PACKED) for module in model.modules())

    blockscale.quantize_model(model, "nvfp4", ignore=["*.1.mlp.down_proj"])
    assert plain_matrices(model) == ["model.layers.1.mlp.down_proj.weight"]
    assert "model.layers.1.mlp.down_proj" in model.config.quantization_config["ignore"]
    with pytest.raises(ValueError, match="already quantized"):
        blockscale.quantize_model(model, "nvfp4", ignore=["*.1.mlp.down_proj"])


@pytest.mark.parametrize(
    ("family", "shape", "kept"),
    [
        ("hunyuan_v1_moe", {"num_experts": 4, "head_dim": 32}, {"wg"}),
        ("mamba", {"time_step_rank": 32}, {"x_proj", "dt_proj", "out_proj"}),
        ("jamba", {"num_experts": 4, "mamba_dt_rank": 32, "attn_layer_period": 2, "attn_layer_offset": 1}, {"dt_proj"}),
        ("bloom", {}, set()),
        ("rwkv", {}, {"output", "value", "head"}),  # The model rescales these in a loop over its blocks.
    ],
)
def test_a_layer_whose_weight_the_model_reads_stays_plain(tmp_path, family, shape, kept):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | shape)
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # Values that MXFP8 holds, so that quantizing loses nothing.
    for weight in plain.requires_grad_(False).parameters():
        if weight.dim() > 1 and weight.shape[-1] % 32 == 0:
            weight.copy_(blockscale.dequantize(blockscale.quantize(weight, "mxfp4"), weight.dtype))
    model = blockscale.quantize_model(copy.deepcopy(plain), "mxfp8")
    linears = {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert linears - {"lm_head", "router"} == kept
    assert_same_logits(model, plain)
    if family == "mamba":  # The command takes every projection.
        plain.save_pretrained(tmp_path / "plain")
        command("quantize", tmp_path / "plain", tmp_path / "packed", "--format", "mxfp8")
        assert_same_logits(blockscale.from_pretrained(tmp_path / "packed"), plain)


def test_reading_a_packed_weight_names_the_remedy():
    layer = blockscale.QuantLinear(32, 8, format="mxfp4")
    assert not hasattr(layer, "weight")
    with pytest.raises(AttributeError, match="ignore="):
        _ = layer.weight


def test_ignore_takes_parents_and_warns_of_a_pattern_that_matches_nothing():
    with pytest.warns(UserWarning, match="ignore has 'down_proj'") as caught:
        model = blockscale.quantize_model(
            tiny_model("llama"), "nvfp4", ignore=["model.layers.1", "*.self_attn", "down_proj"]
        )
    assert [warning.filename for warning in caught] == [__file__]
    packed = {name for name, module in model.named_modules() if isinstance(module, PACKED)}
    assert packed == {f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")}


def test_a_save_in_another_dialect_leaves_no_stale_config(quantized, tmp_path):
    folder = quantized("llama", "compressed-tensors", "mxfp8")
    for model in (blockscale.from_pretrained(folder), blockscale.quantize_model(tiny_model("llama"), "mxfp8")):
        blockscale.from_pretrained(quantized("llama")).save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        assert_same_files(tmp_path, folder)


def test_only_the_subfolder_is_fetched_and_loaded(quantized, tmp_path, monkeypatch):
    source = quantized(*OURS[-1])
    shutil.copytree(source, tmp_path / "fp8")
    fetched = []

    def download(name, **patterns):
        files = ["model.safetensors", "fp8/model.safetensors", "fp8/config.json", "fp8/original/model.safetensors"]
        fetched.extend(huggingface_hub.utils.filter_repo_objects(files, **patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    want = blockscale.from_pretrained(source)(TOKENS).logits
    for name in (tmp_path, "owner/model"):
        assert torch.equal(blockscale.from_pretrained(name, subfolder="fp8")(TOKENS).logits, want)
    assert fetched == ["fp8/model.safetensors", "fp8/config.json"]
    with pytest.raises(FileNotFoundError, match="has no subfolder fp4"):
        blockscale.from_pretrained(tmp_path, subfolder="fp4")
