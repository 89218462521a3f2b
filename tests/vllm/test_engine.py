"""Real engines on a GPU, with vLLM's compiler and its CUDA graphs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import blockscale
import pytest
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "python"))

from models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_ENGINE = {"max_model_len": 256, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 28}
SMALL_ENGINE |= {"max_num_seqs": 8, "quantization": "blockscale"}


@pytest.fixture
def environment(tmp_path):
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return os.environ | local | {"VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}


@pytest.fixture
def chat_model(tmp_path):
    """A machine without a network can name a folder that this made elsewhere."""
    if folder := os.environ.get("BLOCKSCALE_CHAT_MODEL"):
        return folder
    blockscale.from_pretrained(CHAT_MODEL, quantize="nvfp4").save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@contextlib.contextmanager
def server(model, environment, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_ENGINE.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen([*command, *flags], env=environment, stdout=output, stderr=output, process_group=0)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1/chat/completions"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_served_model_talks_sense(chat_model, environment, tmp_path):
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    body = json.dumps(question | {"model": chat_model, "temperature": 0, "max_tokens": 16, "logprobs": True}).encode()
    with server(chat_model, environment, tmp_path / "server.log") as url:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            assert "Paris" in json.load(response)["choices"][0]["message"]["content"]


def save_two_models(folder, family, formats):
    for name, factor in [("first", 1), ("second", -0.7)]:
        model = tiny_model(family, head_dim=64).requires_grad_(False)
        for weight in model.parameters():
            weight.mul_(factor)
        for format in formats:
            blockscale.quantize_model(model, format, experts_only=format != formats[-1])
        model.save_pretrained(folder / name)


def log_of_a_right_engine(folder, options, environment):
    command = [sys.executable, Path(__file__).with_name("engine.py"), folder, json.dumps(SMALL_ENGINE | options)]
    with (folder / "engine.log").open("w") as log:
        status = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=900).returncode
    assert status == 0, (folder / "engine.log").read_text()[-6000:]
    return (folder / "engine.log").read_text()


@pytest.mark.parametrize(
    ("family", "formats", "options", "invariant"),
    [
        ("qwen3_moe", ["nvfp4", "mxfp8"], {}, "1"),
        ("gpt_oss", ["mxfp4"], {"load_format": "dummy"}, "0"),
        ("qwen3_moe", ["nvfp4"], {"additional_config": {"blockscale": {"activations": "nvfp4"}}}, "0"),
    ],
    ids=["mixed-invariant", "dummy", "nvfp4-activations"],
)
def test_an_engine_is_right_before_and_after_a_reload(environment, tmp_path, family, formats, options, invariant):
    save_two_models(tmp_path, family, formats)
    log_of_a_right_engine(tmp_path, options, environment | {"VLLM_BATCH_INVARIANT": invariant})


def test_an_engine_is_right_after_a_restart_from_the_compile_cache(environment, tmp_path):
    save_two_models(tmp_path, "gpt_oss", ["mxfp4"])
    logs = [log_of_a_right_engine(tmp_path, {}, environment) for _ in range(2)]
    assert ["Directly load" in log for log in logs] == [False, True]
