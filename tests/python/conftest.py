import functools
import shutil

import pytest
import torch
from command import COMMAND, blockscale, read_config, read_tensors, write_model
from models import tiny_model


def pytest_configure(config):
    config.addinivalue_line("markers", "full: is slow, or downloads a large model; runs only if -m names it")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    if not COMMAND.exists():
        raise pytest.UsageError(f"{COMMAND} is not built; run make build, or set BLOCKSCALE_COMMAND")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and "full" not in item.config.getoption("markexpr"):
        pytest.skip("is slow, or downloads a large model; select it with -m full")
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@functools.cache
def why_no_gpu():
    return blockscale("doctor")["why_no_gpu"]


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-f32"),
        pytest.param(("cpu", torch.bfloat16), id="cpu-bf16"),
        pytest.param(("cuda", torch.bfloat16), id="cuda-bf16", marks=pytest.mark.gpu),
    ]
)
def target(request):
    """A device, and a type of activations."""
    return request.param


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The folder of a family's tiny model, as transformers saves it."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def exported(plain, tmp_path_factory):
    """The same, quantized and saved by a producer's own code."""

    @functools.cache
    def export(family, dialect, format_name):
        import producers  # Takes seconds, and most tests do without.

        folder = tmp_path_factory.mktemp(f"{family}-{dialect}-{format_name}")
        tokens = torch.randint(64, (2, 32), generator=torch.Generator().manual_seed(2))
        producers.EXPORTERS[dialect](plain(family), folder, format_name, tokens)
        return folder

    return export


@pytest.fixture(scope="session")
def quantized(plain, tmp_path_factory):
    """The same, quantized by the command."""

    @functools.cache
    def quantize(family, dialect="modelopt", format_name="nvfp4"):
        folder = tmp_path_factory.mktemp(f"{family}-ours")
        blockscale("quantize", plain(family), folder, "--format", format_name, "--dialect", dialect)
        return folder

    return quantize


@pytest.fixture
def damaged(quantized, tmp_path):
    """A copy of a sound model with some tensors or options replaced, or for None removed."""

    def write(tensors=None, config=None, family="deepseek_v3", dialect="modelopt"):
        source = quantized(family, dialect)
        parts = read_tensors(source) | (tensors or {}), read_config(source) | (config or {})
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        return write_model(tmp_path / "model", *({k: v for k, v in part.items() if v is not None} for part in parts))

    return write


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param
