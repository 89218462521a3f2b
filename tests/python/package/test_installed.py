"""What the wheel holds, and how its libraries live beside PyTorch's."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import blockscale
import pytest
from command import ROOT

PACKAGE = Path(blockscale.cmake_prefix_path)


def output_of(*arguments, **options):
    result = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_is_abi3_and_holds_the_command():
    wheel = importlib.metadata.distribution("blockscale")
    assert wheel.version == blockscale.__version__
    assert "Tag: cp310-abi3-" in wheel.read_text("WHEEL")
    files = {file.name: file for file in wheel.files}
    assert {"py.typed", "blockscale.h", "blockscale.hpp", "LICENSE"} <= files.keys()
    assert sorted(name for name in files if ".so" in name) == ["libblockscale.so.0", "libblockscale_torch.so"]
    assert files["blockscale"].parent.name == "bin"


def test_the_shim_needs_only_the_stable_abi_of_a_cpu_only_pytorch():
    needed = output_of("nm", "--dynamic", "--demangle", "--undefined-only", PACKAGE / "lib/libblockscale_torch.so")
    assert "aoti_torch_empty_strided" in needed
    assert re.findall(r".*(?:at::|c10::|torch::|\bPy|cuda_stream).*", needed) == []


def test_importing_starts_no_gpu_and_no_second_openmp():
    script = (
        "import sys, blockscale, torch; blockscale.quantize(torch.ones(4096, 4096), 'mxfp4');"
        "assert not torch.cuda.is_initialized() and 'transformers' not in sys.modules;"
        "print(open('/proc/self/maps').read())"
    )
    assert len(set(re.findall(r"\S*libgomp\S*", output_of(sys.executable, "-c", script)))) == 1


def test_it_writes_nothing_and_needs_no_program(tmp_path):
    """So it runs in a read-only image that has no compiler."""
    script = (
        "import resource, blockscale, torch; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0));"
        "layer = blockscale.QuantLinear.from_weights(blockscale.quantize(torch.ones(64, 64), 'mxfp4'));"
        "print(layer(torch.ones(1, 64, dtype=layer.dtype))[0, 0].item())"
    )
    bare = {"PATH": "", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert output_of(sys.executable, "-B", "-c", script, env=bare, cwd=tmp_path) == "64.0\n"
    assert list(tmp_path.iterdir()) == []


def test_cmake_finds_the_packages_library(tmp_path):
    output_of("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={PACKAGE}")
    output_of("cmake", "--build", tmp_path, "--target", "gemm")
    output_of(tmp_path / "gemm")


@pytest.mark.full
def test_pip_builds_the_repository_in_a_new_environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment}
    output_of(sys.executable, "-m", "venv", "venv", **options)
    output_of("venv/bin/pip", "wheel", "--no-deps", f"git+file://{ROOT}", **options)
    (wheel,) = tmp_path.glob("blockscale-*.whl")
    assert wheel.stat().st_size < 40e6
    output_of("venv/bin/pip", "install", wheel, **options)
    output_of("venv/bin/blockscale", "run", "--model", "gpt-oss-20b", **options)
    output_of("venv/bin/python", ROOT / "examples/layers.py", **options)
