"""A save is whole or absent, harms nothing, and gives back all that was loaded."""

import copy
import gc
import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import weakref

import blockscale
import huggingface_hub
import pytest
import torch
import transformers
from any_family import exact_model, logits
from blockscale._transformers import folders, source
from command import read_config, read_tensors, same_bytes, write_model
from models import tiny_model
from plain_models import TOKENS, assert_same_tensors

Auto = transformers.AutoModelForCausalLM
DRAFT = {"mtp.fc.weight": torch.arange(96 * 128.0).view(96, 128)}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".")}


@pytest.fixture(scope="module")
def model():
    return blockscale.quantize_model(tiny_model("llama"), "mxfp4")


@pytest.fixture
def occupied(quantized, tmp_path):
    """A folder with another model in several shards, and with files that are not the model's."""
    folder = tmp_path / "model"
    blockscale.from_pretrained(quantized("mixtral")).save_pretrained(folder, max_shard_size="100KB")
    (folder / "logs").mkdir()
    for name in ("tokenizer.json", "logs/run.txt", "inputs.safetensors"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def streamed(monkeypatch):
    """Unused tensors stay in their files, as large ones do."""
    monkeypatch.setattr(source, "_HELD_TOTAL_BYTES", 0)


@pytest.fixture(params=["exchanged", "mount point"])
def without_exchange(request, monkeypatch):
    def refuse(*_):
        raise OSError("Device or resource busy")

    if request.param == "mount point":
        monkeypatch.setattr(folders, "_exchange", refuse)
    return request.param == "mount point"


def test_a_save_replaces_the_old_model_and_nothing_else(model, occupied, tmp_path, without_exchange):
    model.save_pretrained(tmp_path / "fresh")
    others = {name: name.encode() for name in ("tokenizer.json", "logs/run.txt", "inputs.safetensors")}
    occupied.chmod(0o750)
    (occupied / "config.json").chmod(0o600)
    (tmp_path / "link").symlink_to(occupied)
    before = occupied.stat()
    model.save_pretrained(tmp_path / "link")
    files = files_of(occupied)
    # The index hides inputs.safetensors from engines.
    assert set(json.loads(files.pop("model.safetensors.index.json"))["weight_map"].values()) == {"model.safetensors"}
    assert files == files_of(tmp_path / "fresh") | others
    assert (occupied.stat().st_ino, occupied.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (occupied / "config.json").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "link", "model"]
    assert (tmp_path / "link").is_symlink()


def test_shards_replace_a_single_file(model, tmp_path):
    model.save_pretrained(tmp_path)
    want = read_tensors(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_tensors(read_tensors(tmp_path), want)
    assert torch.equal(blockscale.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["model", "new"])
def test_a_full_disk_changes_nothing(model, occupied, tmp_path, name):
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    files = files_of(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            model.save_pretrained(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (sorted(tmp_path.rglob("*")), files_of(tmp_path)) == (before, files)


def stopped_at(step, how, action):
    """Runs `action` in a child that is stopped before its change number `step`. Returns whether it got that far."""
    if (child := os.fork()) == 0:
        changes = itertools.count()

        def stop(event, _):
            if event in ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir") and next(changes) == step:
                os.kill(os.getpid(), how)

        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.addaudithook(stop)
            action()
        finally:
            os._exit(next(changes) > step)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_a_save_that_is_stopped_at_any_step_leaves_one_whole_model(tmp_path, without_exchange, how):
    old = {"config.json": b"old", "a.safetensors": b"old", "b.safetensors": b"old", "notes.txt": b"kept"}
    new = {"config.json": b"new", "b.safetensors": b"new", "c.safetensors": b"new"}
    folder, outcomes = tmp_path / "model", set()

    def save():
        with folders.staged(folder, lambda _: ["a.safetensors"]) as staging:
            for name, data in new.items():
                (staging / name).write_bytes(data)

    whole = new | {"notes.txt": b"kept"}
    for step in itertools.count():
        folder.mkdir()
        for name, data in old.items():
            (folder / name).write_bytes(data)
        was_stopped = stopped_at(step, how, save)
        if without_exchange and how == signal.SIGKILL:  # It has no config until the next load or save mends it.
            folders.restore_after_kill(folder)
        outcomes.add([old, whole].index(visible(files_of(folder))))
        save()
        assert files_of(tmp_path) == {f"model/{name}": data for name, data in whole.items()}
        shutil.rmtree(folder)
        if not was_stopped:
            break
    assert outcomes == {0, 1}


def test_the_source_survives_a_save_over_it(quantized, tmp_path, streamed):
    """Its one file has a name that no save would write or remove by itself."""
    tensors = read_tensors(quantized("llama")) | DRAFT
    folder = write_model(tmp_path / "model", tensors, read_config(quantized("llama")))
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    model = blockscale.from_pretrained(folder)
    for size in ("40KB", "1GB"):
        model.save_pretrained(folder, max_shard_size=size)
        assert_same_tensors(read_tensors(folder), tensors)
    assert [path.name for path in folder.glob("*.safetensors")] == ["model.safetensors"]
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    assert_same_tensors(read_tensors(folder), tensors)


def test_a_source_that_was_overwritten_is_named(quantized, tmp_path, streamed):
    folder = write_model(tmp_path / "model", read_tensors(quantized("llama")) | DRAFT, read_config(quantized("llama")))
    model = blockscale.from_pretrained(folder)
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b"more")
    with pytest.raises(OSError, match="was modified after the model was loaded"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_small_unused_tensors_outlast_their_file(quantized, tmp_path):
    folder = write_model(tmp_path / "model", read_tensors(quantized("llama")) | DRAFT, read_config(quantized("llama")))
    model = blockscale.from_pretrained(folder)
    os.utime(folder / "model.safetensors", (0, 0))
    model.save_pretrained(tmp_path / "saved")
    assert same_bytes(read_tensors(tmp_path / "saved")["mtp.fc.weight"], DRAFT["mtp.fc.weight"])


@pytest.mark.parametrize("name", ["adapter_config.json", "consolidated.safetensors"])
def test_a_file_that_would_win_over_the_save_is_named(model, occupied, name):
    (occupied / name).write_text("{}")
    before = files_of(occupied)
    with pytest.raises(FileExistsError, match=name):
        model.save_pretrained(occupied)
    assert files_of(occupied) == before


def test_kv_cache_settings_outlast_a_swapped_layer(quantized, tmp_path):
    folder = shutil.copytree(quantized("llama", "modelopt"), tmp_path / "model")
    config, sidecar = read_config(folder), folder / "hf_quant_config.json"
    scheme = config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    (folder / "config.json").write_text(json.dumps(config))
    sidecar.write_text(sidecar.read_text().replace('"kv_cache_quant_algo": null', '"kv_cache_quant_algo": "FP8"'))
    model = blockscale.from_pretrained(folder)
    model.model.layers[0].self_attn.o_proj = torch.nn.Linear(128, 128, bias=False, dtype=model.dtype)
    model.save_pretrained(folder)
    assert read_config(folder)["quantization_config"]["kv_cache_scheme"] == scheme
    assert json.loads(sidecar.read_text())["quantization"]["kv_cache_quant_algo"] == "FP8"


def test_quantize_model_keeps_what_transformers_left_in_the_files(plain, tmp_path, streamed):
    config = read_config(plain("llama")) | {"our_own_key": [1, 2]}
    folder = write_model(tmp_path / "model", read_tensors(plain("llama")) | DRAFT, config)
    generation = '{"temperature": 0.6, "our_own_key": 3}'  # transformers loads this, but refuses to save it.
    (folder / "generation_config.json").write_text(generation)
    blockscale.quantize_model(Auto.from_pretrained(folder), "nvfp4").save_pretrained(folder)
    blockscale.from_pretrained(folder).save_pretrained(folder)
    assert (folder / "generation_config.json").read_text() == generation
    assert same_bytes(read_tensors(folder)["mtp.fc.weight"], DRAFT["mtp.fc.weight"])
    saved = read_config(folder)
    assert "mtp.fc" in saved.pop("quantization_config")["ignore"]
    assert saved == config


def test_a_language_model_is_saved_with_its_vision_tower(tmp_path):
    whole = exact_model("qwen3_5_moe")
    whole.save_pretrained(tmp_path / "plain")
    blockscale.quantize_model(Auto.from_pretrained(tmp_path / "plain"), "mxfp4").save_pretrained(tmp_path / "first")
    text = blockscale.from_pretrained(tmp_path / "first", model_class=Auto)
    assert type(text) is not type(whole)
    text.config.max_position_embeddings = 99
    text.save_pretrained(tmp_path / "second")
    assert_same_tensors(read_tensors(tmp_path / "second"), read_tensors(tmp_path / "first"))
    config = read_config(tmp_path / "first")
    config["text_config"]["max_position_embeddings"] = 99
    assert read_config(tmp_path / "second") == config
    again = blockscale.from_pretrained(tmp_path / "second", model_class=type(whole))
    torch.testing.assert_close(logits(again), logits(whole), atol=1e-3, rtol=1e-3)


def test_a_tensor_that_loading_rounds_is_saved_unrounded_until_it_changes(quantized, tmp_path):
    tensors = read_tensors(quantized("llama"))
    for name in ("model.norm.weight", "lm_head.weight"):
        tensors[name] = tensors[name].float() * 1.001
    model = blockscale.from_pretrained(write_model(tmp_path / "model", tensors, read_config(quantized("llama"))))
    model.lm_head.weight.data *= 2
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors | {"lm_head.weight": model.lm_head.weight.data})


def test_a_changed_config_wins_over_its_older_spelling(quantized, tmp_path):
    config = read_config(quantized("llama"))
    config["rope_scaling"] = config.pop("rope_parameters") | {"rope_type": "linear", "factor": 2.0}
    model = blockscale.from_pretrained(write_model(tmp_path / "model", read_tensors(quantized("llama")), config))
    model.config.rope_parameters["factor"] = 4.0
    model.save_pretrained(tmp_path / "saved")
    assert blockscale.from_pretrained(tmp_path / "saved").config.rope_parameters["factor"] == 4.0


def test_a_save_unpacks_one_layer_at_a_time(model, tmp_path, monkeypatch):
    alive, most = weakref.WeakSet(), 0
    save = blockscale.QuantLinear._save_to_state_dict

    def watch(module, state, *arguments):
        nonlocal most
        save(module, state, *arguments)
        alive.update(state.values())
        most = max(most, len(alive))

    monkeypatch.setattr(blockscale.QuantLinear, "_save_to_state_dict", watch)
    model.save_pretrained(tmp_path)
    assert 0 < most <= 6  # A layer has three tensors, and the model has fourteen layers.


def test_a_layer_that_was_swapped_by_hand_is_declared(quantized, tmp_path):
    model = blockscale.from_pretrained(quantized("llama", "compressed-tensors", "mxfp8"))
    model.model.layers[0].mlp.up_proj = torch.nn.Linear(128, 96, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.up_proj" in read_config(tmp_path)["quantization_config"]["ignore"]
    assert torch.equal(blockscale.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_an_inner_model_and_a_given_state_dict_are_saved(model, tmp_path):
    model.model.save_pretrained(tmp_path / "inner")
    inner = blockscale.from_pretrained(tmp_path / "inner", model_class=transformers.AutoModel)
    assert torch.equal(inner(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)
    state = model.state_dict()
    state["model.layers.1.mlp.up_proj.bias"] = state["model.layers.1.mlp.up_proj.bias"] + 1
    model.save_pretrained(tmp_path / "given", state_dict=state)
    assert_same_tensors(read_tensors(tmp_path / "given"), state)


def test_push_to_hub_sends_the_new_files_and_removes_stale_ones(model, tmp_path, monkeypatch):
    sent = {}
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda _, name, **__: type("Url", (), {"repo_id": name}))
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", lambda _, **options: sent.update(options))
    (tmp_path / "private.txt").touch()
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="owner/model")
    assert sorted(sent["allow_patterns"]) == ["config.json", "generation_config.json", "model.safetensors"]
    assert (sent["repo_id"], "hf_quant_config.json" in sent["delete_patterns"]) == ("owner/model", True)


def test_del_frees_a_model_at_once(quantized, tmp_path):
    for make in (
        lambda: blockscale.from_pretrained(quantized("mixtral")),
        lambda: blockscale.quantize_model(tiny_model("mixtral"), "nvfp4"),
    ):
        make()  # A first call imports modules, which leaves cycles of its own.
        gc.disable()
        try:
            model = make()
            model.save_pretrained(tmp_path)
            references = [weakref.ref(module) for module in model.modules()]
            del model
            assert [reference() for reference in references if reference()] == []
        finally:
            gc.enable()


def test_a_copy_saves_itself_and_a_pickle_needs_no_files(quantized, tmp_path, streamed):
    tensors = read_tensors(quantized("llama")) | DRAFT
    folder = write_model(tmp_path / "model", tensors, read_config(quantized("llama")))
    model, pickled = blockscale.from_pretrained(folder), io.BytesIO()
    torch.save(model, pickled)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    twin.save_pretrained(tmp_path / "twin")
    assert_same_tensors(read_tensors(tmp_path / "twin"), tensors | {"lm_head.weight": twin.lm_head.weight.data})
    del model, twin
    (folder / "model.safetensors").write_bytes(b"")
    torch.load(io.BytesIO(pickled.getvalue()), weights_only=False).save_pretrained(tmp_path / "unpickled")
    assert_same_tensors(read_tensors(tmp_path / "unpickled"), tensors)


def test_a_byte_order_mark_and_hidden_files_are_passed_over(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "._model.safetensors").write_bytes(bytes(64))
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text())), encoding="utf-8-sig")
    assert torch.equal(blockscale.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
