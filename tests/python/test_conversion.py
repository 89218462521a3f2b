"""quantize and dequantize: what is converted, what is carried over, and that nothing is ever lost."""

import filecmp
import functools
import json
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from command import (
    COMMAND,
    attempt,
    blockscale,
    read_config,
    read_tensors,
    refusal,
    relative_error,
    run_layer,
    same_bytes,
    seeded_states,
    write_model,
)
from raw_files import write_entries
from safetensors.torch import load_file, save_file

# What rounding Gaussian values to each format costs, give or take.
ROUNDING_ERRORS = {"nvfp4": (0.08, 0.11), "mxfp4": (0.10, 0.13), "mxfp8": (0.02, 0.03)}
# A write past this fails as it does on a full disk.
SMALL_DISK = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("format_name", ROUNDING_ERRORS)
def test_a_single_file_there_and_back(tmp_path, format_name, dialect, dtype):
    tensors = {
        "weight": seeded_states(33, 96),
        "a.weight": seeded_states(50, 64) * 100,
        "zero.weight": torch.zeros(2, 32),
    }
    tensors = {name: value.to(dtype) for name, value in tensors.items()} | {"steps": torch.tensor(3)}
    source, middle, end = (tmp_path / f"{name}.safetensors" for name in "abc")
    save_file(tensors, source)
    report = blockscale("quantize", source, middle, "--format", format_name, "--dialect", dialect)
    assert (report["converted"], report["copied"]) == (3, 1)
    blockscale("dequantize", middle, end, "--dtype", "f32")
    back = load_file(end)
    assert back.keys() == tensors.keys()
    assert back["steps"] == 3
    assert not back["zero.weight"].any()
    lowest, highest = ROUNDING_ERRORS[format_name]
    for name in ("weight", "a.weight"):
        assert lowest < relative_error(back[name], tensors[name]) < highest


def test_a_matrix_of_many_chunks_at_an_odd_offset(tmp_path):
    rows = seeded_states(7, 4096)
    whole = rows.repeat(200, 1)
    for name, weight in [("few", rows), ("many", whole)]:
        entries = {"a.weight": ("F32", list(weight.shape), weight.numpy().tobytes())}
        for padding in range(2):
            if write_entries(tmp_path / name, entries, padding)["a.weight"][0] % 2:
                break
        blockscale("quantize", tmp_path / name, tmp_path / f"{name}-4", "--format", "nvfp4")
        blockscale("dequantize", tmp_path / f"{name}-4", tmp_path / f"{name}-32", "--dtype", "f32")
    few, many = (read_tensors(tmp_path / f"{name}-32")["a.weight"] for name in ("few", "many"))
    assert torch.equal(many, few.repeat(200, 1))


def test_named_chat_templates_are_carried_over(tmp_path):
    source = write_model(tmp_path / "source", {"a.weight": torch.ones(8, 32)})
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    blockscale("quantize", source, tmp_path / "out", "--format", "nvfp4")
    assert (tmp_path / "out/additional_chat_templates/tool_use.jinja").read_text() == "{{ tools }}"


def test_more_shards_than_files_may_be_open(tmp_path):
    source = write_model(tmp_path / "source", {f"{n}.weight": torch.ones(8, 32) for n in range(80)})
    few_files = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (32, 32))
    result = attempt("quantize", source, tmp_path / "out", "--format=nvfp4", "--max-shard-size=1", preexec_fn=few_files)
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 80


def test_a_routers_own_layers_are_left_alone(tmp_path):
    save_file(
        {f"mlp.{name}.weight": torch.ones(8, 32) for name in ("gate.wg", "gate_proj")}, tmp_path / "in.safetensors"
    )
    blockscale("quantize", tmp_path / "in.safetensors", tmp_path / "out", "--format", "mxfp4")
    scaled = [name for name in read_tensors(tmp_path / "out") if name.endswith("weight_scale")]
    assert scaled == ["mlp.gate_proj.weight_scale"]


def test_what_is_left_alone_and_carried_over(plain, tmp_path):
    source = shutil.copytree(plain("deepseek_v3"), tmp_path / "source")
    (tmp_path / "blob").write_text("{}")
    (source / "tokenizer.json").symlink_to(tmp_path / "blob")
    (source / "pytorch_model.bin").write_text("old weights")
    blockscale("quantize", source, tmp_path / "out", "--format", "nvfp4")

    files = ["config.json", "generation_config.json", "hf_quant_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == files
    assert not (tmp_path / "out/tokenizer.json").is_symlink()
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    kept = {name for name in before if same_bytes(before[name], after[name])}
    assert kept == {name for name in before if "proj" not in name}
    config = read_config(tmp_path / "out")
    assert config.pop("quantization_config")["ignore"] == ["lm_head", "model.embed_tokens", "model.layers.1.mlp.gate"]
    assert config == read_config(source)

    blockscale("dequantize", tmp_path / "out", tmp_path / "back")
    assert read_config(tmp_path / "back") == read_config(source)
    assert not (tmp_path / "back/hf_quant_config.json").exists()


def test_shards_and_a_single_file_hold_the_same_model(plain, quantized, tmp_path):
    blockscale("quantize", plain("granitemoe"), tmp_path / "shards", "--format", "nvfp4", "--max-shard-size", "100KB")
    blockscale("quantize", plain("granitemoe"), tmp_path / "one.safetensors", "--format", "nvfp4")
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["weight_map"].keys() == read_tensors(quantized("granitemoe")).keys()
    states = seeded_states()
    want = run_layer(quantized("granitemoe"), tmp_path, states)
    for name in ("shards", "one.safetensors"):
        assert torch.equal(run_layer(tmp_path / name, tmp_path, states), want)


def test_a_width_that_is_no_multiple_of_the_block(tmp_path):
    odd = {"odd.weight": torch.ones(4, 48)}
    source = write_model(tmp_path / "both", odd | {"even.weight": torch.ones(4, 32)})
    assert blockscale("quantize", source, tmp_path / "a", "--format", "mxfp4")["skipped"] == ["odd.weight"]
    assert "odd" in read_config(tmp_path / "a")["quantization_config"]["ignore"]
    message = refusal("quantize", write_model(tmp_path / "odd", odd), tmp_path / "b", "--format", "mxfp4")
    assert "'odd.weight' is F32 [4, 48], but mxfp4 needs K to be a multiple of 32" in message


def test_nothing_is_rounded_twice_or_converted_in_vain(plain, quantized, tmp_path):
    assert "is already quantized" in refusal("quantize", quantized("llama"), tmp_path / "out", "--format", "mxfp4")
    assert "holds no block-scaled weight" in refusal("dequantize", plain("llama"), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("output", ["new", "new.safetensors", "old.safetensors"])
@pytest.mark.parametrize("fault", ["nan", "inf", "full disk"])
@pytest.mark.parametrize("format_name", ["nvfp4", "mxfp8"])
def test_a_failure_half_way_changes_nothing(tmp_path, format_name, fault, output):
    last = torch.ones(256, 256)
    if fault == "full disk":
        options = SMALL_DISK
    else:
        options, last[200, 3] = {}, float(fault)
    source = write_model(tmp_path / "source", {"a.weight": torch.ones(8, 32), "z.weight": last})
    (tmp_path / "old.safetensors").write_text("precious")
    before = snapshot(tmp_path)
    message = refusal("quantize", source, tmp_path / output, "--format", format_name, **options)
    assert ("File too large" if options else "'z.weight' holds a NaN or an infinity in row 200") in message
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("largest", ["tokenizer.json", "config.json"])
def test_a_disk_that_fills_before_or_after_the_weights(tmp_path, largest):
    source = write_model(tmp_path / "source", {"a.weight": torch.ones(8, 32)})
    (source / largest).write_text(json.dumps({"note": "x" * 30_000}))
    before = snapshot(tmp_path)
    assert f"{largest}: File too large" in refusal(
        "quantize", source, tmp_path / "out", "--format", "nvfp4", **SMALL_DISK
    )
    assert snapshot(tmp_path) == before


def on_small_disk(folder, options, script):
    """Runs a shell script in a file system that only it can see, and that goes when it ends."""
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && cd "$0" && {script}'
    return subprocess.run(["unshare", "-Urm", "sh", "-c", mount, folder], capture_output=True, text=True)


@pytest.mark.parametrize("output", ["new", "old.safetensors"])
def test_a_real_disk_that_fills_at_any_point(tmp_path, output):
    if not shutil.which("unshare") or on_small_disk(tmp_path, "size=4k", "true").returncode != 0:
        pytest.skip("this system lets no user mount a tmpfs")
    source = write_model(tmp_path / "source", {f"{n}.weight": torch.ones(64, 128) for n in range(3)}, {"a": 1})
    (source / "tokenizer.json").write_text("{}")
    (disk := tmp_path / "disk").mkdir()
    convert = shlex.join(map(str, [COMMAND, "quantize", source, output, "--format=nvfp4", "--max-shard-size=5KB"]))
    script = f"echo precious >old.safetensors; {convert} >/dev/null || {{ ls -A; cat old.safetensors; exit 1; }}"
    # Room for one more page, or one more file, each time until it fits.
    for options in ("nr_blocks={}", "nr_inodes={}"):
        for room in range(2, 30):
            result = on_small_disk(disk, options.format(room), f"{script}; {shlex.quote(str(COMMAND))} verify {output}")
            if result.returncode == 0:
                break
            assert "No space left on device" in result.stderr
            assert result.stdout == "old.safetensors\nprecious\n"
        assert (room > 2, "no fault found" in result.stdout) == (True, True)


def bytes_written(process):
    counters = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
    return int(counters["wchar"])


@pytest.mark.parametrize("output", ["new", "old.safetensors"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_half_way_leaves_no_output(tmp_path, how, output):
    source = tmp_path / "source.safetensors"
    write_entries(source, {f"{index}.weight": ("BF16", [1024, 1024], None) for index in range(2000)})
    (scratch := tmp_path / "scratch").mkdir()
    (scratch / "old.safetensors").write_text("precious")
    flags = [scratch / output, "--format", "nvfp4", "--max-shard-size", "2MB"]
    with subprocess.Popen([COMMAND, "quantize", source, *flags]) as process:
        while bytes_written(process) < 5_000_000 and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(how)
    assert process.returncode == -how
    assert (scratch / "old.safetensors").read_text() == "precious"
    assert all(path.match(".blockscale-*.partial") for path in scratch.iterdir() if path.name != "old.safetensors")
    save_file({"a.weight": torch.ones(8, 32)}, source)
    assert blockscale("quantize", source, *flags)["converted"] == 1


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("source", "is the input"),
        ("source/.", "is the input"),
        ("source/model.safetensors", "is the input"),
        ("link.safetensors", "is the input"),
        ("full", "it exists, and is not an empty folder"),
        ("full/notes", "it exists, and is not an empty folder"),
        ("absent/out", "No such file or directory"),
        *((name, "the only format written is safetensors") for name in ("x.gguf", "X.GGUF", "x.bin", "x.pt")),
    ],
)
def test_outputs_that_are_refused(plain, tmp_path, output, expected):
    source = shutil.copytree(plain("llama"), tmp_path / "source")
    (tmp_path / "link.safetensors").symlink_to(source / "model.safetensors")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes").write_text("precious")
    before = snapshot(tmp_path)
    assert expected in refusal("quantize", source, f"{tmp_path}/{output}", "--format", "nvfp4")
    assert snapshot(tmp_path) == before


def test_the_name_of_the_output_decides_between_a_file_and_a_folder(quantized, tmp_path):
    assert "end it with a slash" in refusal("dequantize", quantized("llama"), tmp_path / "x.gguf")
    for name, is_folder in [("x.gguf/", True), ("llama-3.1", True), ("X.SAFETENSORS", False)]:
        blockscale("dequantize", quantized("llama"), f"{tmp_path}/{name}")
        assert (tmp_path / name).is_dir() == is_folder


def peak_bytes(*args):
    """From a small parent: a child's peak counts the memory of the process that forked it."""
    script = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", script, COMMAND, *map(str, args)]))


def test_memory_does_not_grow_with_the_model(tmp_path):
    source, middle, end = (tmp_path / f"{name}.safetensors" for name in "abc")
    write_entries(source, {f"{name}.weight": ("BF16", [8192, 8192], None) for name in ("a", "lm_head")})
    assert peak_bytes("quantize", source, middle, "--format", "nvfp4") < 64 << 20
    assert peak_bytes("dequantize", middle, end) < 64 << 20
    assert peak_bytes("verify", middle, "--against", source) < 96 << 20
    for path in (middle, end):
        path.unlink()


@pytest.mark.parametrize("output", ["folder", "one.safetensors"])
def test_200000_small_tensors_fit_in_256_mib(tmp_path, output):
    source = write_model(tmp_path / "source", {}, {"model_type": "llama"})
    parts = ("gate", "up", "down")
    names = (
        f"model.layers.{i // 512}.mlp.experts.{i % 512}.{part}_proj.weight" for i in range(66_667) for part in parts
    )
    write_entries(source / "model.safetensors", dict.fromkeys(names, ("BF16", [32, 32], None)))
    assert peak_bytes("quantize", source, tmp_path / output, "--format", "nvfp4") < 256 << 20
    shutil.rmtree(tmp_path)


def test_memory_does_not_grow_with_a_file_that_is_carried_over(tmp_path):
    source = write_model(tmp_path / "source", {"a.weight": torch.ones(8, 32)})
    with (source / "samples.tar").open("wb") as file:
        file.seek(100 << 20)
        file.write(b"end")
    assert peak_bytes("quantize", source, tmp_path / "out", "--format", "nvfp4") < 64 << 20
    assert filecmp.cmp(source / "samples.tar", tmp_path / "out/samples.tar", shallow=False)
    shutil.rmtree(tmp_path / "out")
