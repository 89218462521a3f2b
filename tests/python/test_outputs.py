"""Where an output may go, what goes with it, and what it must not touch."""

import json
import shlex
import shutil
import signal
import subprocess
import time

import pytest
import torch
from command import COMMAND, blockscale, read_config, read_tensors, refusal, write_model
from raw_files import write_entries
from safetensors.torch import load_file, save_file
from test_conversion import SMALL_DISK, bytes_written, on_small_disk, snapshot

MODEL_FILES = ["config.json", "hf_quant_config.json", "model.safetensors"]


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", {"a.weight": torch.ones(256, 256)}, {})


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_an_empty_folder_is_filled_and_not_replaced(source, tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    before = out.stat()
    assert "File too large" in refusal("quantize", source, out, "--format", "nvfp4", **SMALL_DISK)
    assert names_in(out) == []
    blockscale("quantize", source, out, "--format", "nvfp4")
    assert (out.stat().st_ino, out.stat().st_mode, names_in(out)) == (before.st_ino, before.st_mode, MODEL_FILES)


def test_a_mount_point(source, tmp_path):
    if not shutil.which("unshare") or on_small_disk(tmp_path, "size=4k", "true").returncode != 0:
        pytest.skip("this system lets no user mount a tmpfs")
    (disk := tmp_path / "disk").mkdir()
    convert = shlex.join(map(str, [COMMAND, "quantize", source, disk, "--format=nvfp4"]))
    result = on_small_disk(disk, "size=1m", f"mkdir lost+found && {convert} >/dev/null && ls -A")
    assert sorted(result.stdout.split()) == sorted([*MODEL_FILES, "lost+found"]), result.stderr


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_a_link_stays_and_its_target_is_written(source, tmp_path, suffix, exists):
    link, target = tmp_path / f"link{suffix}", tmp_path / f"target{suffix}"
    link.symlink_to(target.name)
    if exists:
        (target.touch if suffix else target.mkdir)(0o700)
    blockscale("quantize", source, link, "--format", "nvfp4")
    assert link.is_symlink()
    assert blockscale("verify", target)["weights"] == 1
    assert not exists or target.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_empty_folder_can_be_used_again_after_a_signal(source, tmp_path, how):
    large = tmp_path / "large.safetensors"
    write_entries(large, {f"{index}.weight": ("BF16", [1024, 1024], None) for index in range(2000)})
    (out := tmp_path / "out").mkdir()
    command = [COMMAND, "quantize", large, out, "--format=nvfp4"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while bytes_written(process) < 2_000_000 and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(how)
    assert process.returncode == -how
    assert [path.suffix for path in out.iterdir()] == [".partial"] * (how == signal.SIGKILL)
    blockscale("quantize", source, out, "--format", "nvfp4")
    assert names_in(out) == MODEL_FILES


@pytest.mark.parametrize(
    ("given", "output", "expected"),
    [
        (".", "model.safetensors", "would be read as part of the model"),
        (".", "hf_quant_config.json", "would be read as part of the model"),
        (".", "adapter.safetensors", "would replace a file"),
        (".", "head/model.safetensors", "would replace a file"),
        (".", "../blob.safetensors", "would replace a file"),
        ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "would replace a file"),
        (".", "../linked/model.safetensors", "would replace a file"),
        ("model-00001-of-00002.safetensors", "adapter.safetensors", "would replace a file"),
        ("model-00001-of-00002.safetensors", "model.safetensors", "would be read as part of the model"),
    ],
)
def test_no_output_replaces_or_hides_a_file_of_the_input(tmp_path, given, output, expected):
    two = write_model(tmp_path / "two", {f"{name}.weight": torch.ones(8, 32) for name in "ab"}, {})
    blockscale("quantize", two, model := tmp_path / "model", "--format=mxfp4", "--max-shard-size=1")
    (model / "hf_quant_config.json").unlink()
    (model / "head").mkdir()
    (tmp_path / "linked").mkdir()
    (model / "2_Dense").symlink_to("../linked")
    for name in ("adapter.safetensors", "head/model.safetensors", "../blob.safetensors", "2_Dense/model.safetensors"):
        (model / name).write_text("precious")
    (model / "tokenizer.json").symlink_to("../blob.safetensors")
    before = snapshot(tmp_path)
    assert expected in refusal("dequantize", model / given, model / output)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("stale", ["config.json", "hf_quant_config.json", "model.safetensors.index.json"])
def test_a_single_file_does_not_join_another_models_description(source, tmp_path, stale):
    (other := tmp_path / "other").mkdir()
    (other / stale).write_text("{}")
    assert f"be read with {other / stale}" in refusal("quantize", source, other / "model.safetensors", "--format=mxfp8")
    assert names_in(other) == [stale]


def test_one_shard_does_not_become_a_model(tmp_path):
    two = write_model(tmp_path / "two", {f"{name}.weight": torch.ones(8, 32) for name in "ab"}, {})
    blockscale("quantize", two, model := tmp_path / "model", "--format=mxfp4", "--max-shard-size=1")
    shard = model / "model-00001-of-00002.safetensors"
    assert "is one shard of 2; name its folder" in refusal("dequantize", shard, tmp_path / "half")
    assert blockscale("dequantize", shard, tmp_path / "half.safetensors")["converted"] == 1


def test_a_model_that_lacks_an_expert_is_not_converted(plain, quantized, tmp_path):
    for command, whole, options in (("quantize", plain, ["--format=nvfp4"]), ("dequantize", quantized, [])):
        tensors, config = read_tensors(whole("qwen3_moe")), read_config(whole("qwen3_moe"))
        rest = {name: tensor for name, tensor in tensors.items() if ".experts.1." not in name}
        model = write_model(tmp_path / command, rest, config)
        assert "expert 1 is missing" in refusal(command, model, tmp_path / "out", *options)


def test_only_copies_of_the_model_are_left_out(source, tmp_path):
    copies = ["model.fp16.safetensors", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"]
    additions = ["model-mtp.safetensors", "model.visual.safetensors", "mmproj.gguf", "faiss.index.json", "model.json"]
    for name in copies + additions:
        (source / name).write_text(name)
    assert blockscale("quantize", source, out := tmp_path / "out", "--format=nvfp4")["left_out"] == copies
    assert [(out / name).read_text() for name in additions] == additions


def test_carrying_files_publishes_nothing_new(source, tmp_path):
    (tmp_path / "private.txt").write_text("beside the model")
    (source / "up").symlink_to("..")
    modes = {"notes.txt": 0o600, "run.sh": 0o755}
    for name, mode in modes.items():
        (source / name).touch()
        (source / name).chmod(mode)
    blockscale("quantize", source, out := tmp_path / "out", "--format=nvfp4")
    assert names_in(out) == sorted([*MODEL_FILES, *modes])
    assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes


def test_runs_output_does_not_join_or_spoil_the_model(quantized, tmp_path):
    model = shutil.copytree(quantized("llama"), tmp_path / "model")
    assert "would replace a file" in refusal("run", model, "--output", model / "generation_config.json")
    (model / "model.safetensors").rename(model / "weights.safetensors")
    assert "would be read as part of the model" in refusal("run", model, "--output", model / "y.safetensors")


def test_subfolders_and_extra_weights_are_carried_there_and_back(source):
    for folder in ("1_Pooling/deep", "2_Dense", "3_Normalize", ".git"):
        (source / folder).mkdir(parents=True)
    carried = ["1_Pooling/config.json", "1_Pooling/deep/a", "2_Dense/model.safetensors", "sparse_linear.pt"]
    for name in [*carried, ".git/HEAD", "pytorch_model.bin", "consolidated.00.pth"]:
        (source / name).write_text(name)
    save_file({"w": torch.ones(1)}, source / "adapter_model.safetensors")
    (source / "2_Dense/loop").symlink_to("..")
    (out := source / "out").mkdir()
    assert blockscale("quantize", source, out, "--format=nvfp4")["left_out"] == [
        "consolidated.00.pth",
        "pytorch_model.bin",
    ]
    assert blockscale("dequantize", out, back := source.parent / "back")["left_out"] == []
    folders = ["1_Pooling", "1_Pooling/deep", "2_Dense", "3_Normalize"]
    model = ["adapter_model.safetensors", "config.json", "model.safetensors", "model.safetensors.index.json"]
    assert names_in(back) == sorted(carried + folders + model)
    assert [(back / name).read_text() for name in carried] == carried
    assert json.loads((back / model[3]).read_text())["weight_map"].keys() == load_file(back / model[2]).keys()
