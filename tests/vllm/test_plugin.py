"""The plug-in, as vLLM itself finds, configures, loads and reloads it, on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import blockscale
import pytest
import torch

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("python", "python/package")]

from any_family import exact_model
from models import tiny_model

CASES = [
    ("gpt_oss", "mxfp4", "gpt-oss"),
    ("qwen3_moe", "nvfp4", "modelopt"),
    ("mixtral", "nvfp4", "compressed-tensors"),
    ("nemotron_h", "nvfp4", "modelopt"),  # Its experts have no gate.
    ("llama", "mxfp8", "compressed-tensors"),
    ("llama", "mxfp4", "modelopt"),
    ("qwen3_moe", "mixed", "modelopt"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each holds two checkpoints of one model. Two ranks cut the experts' 96 columns into 64 and 32."""
    made = []
    for family, format, dialect in CASES:
        made.append(tmp_path_factory.mktemp(f"{family}-{dialect}-{format}"))
        for name, factor in [("first", 1), ("second", -0.7)]:
            shape = {"head_dim": 64} | ({"intermediate_size": 128} if family == "llama" else {})
            if family == "nemotron_h":
                model = exact_model(family, torch.bfloat16, layers_block_type=["attention", "moe"], **shape)
            else:
                model = tiny_model(family, **shape)
            model.requires_grad_(False)
            for weight in model.parameters():
                weight.mul_(factor)
            if format == "mixed":
                blockscale.quantize_model(model, "nvfp4", dialect=dialect, experts_only=True)
            blockscale.quantize_model(model, "mxfp8" if format == "mixed" else format, dialect=dialect)
            model.save_pretrained(made[-1] / name)
    return made


@pytest.mark.parametrize(
    ("ranks", "batch_invariant", "load_format", "reload_mode"),
    [(1, "0", "auto", "layerwise"), (2, "0", "auto", "direct"), (1, "1", "dummy", "direct")],
)
def test_vllm_loads_and_reloads_every_layer(folders, tmp_path, ranks, batch_invariant, load_format, reload_mode):
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"VLLM_BATCH_INVARIANT": batch_invariant, "BLOCKSCALE_BATCH_INVARIANT": "0"}
    environment |= {"LOAD_FORMAT": load_format, "VLLM_RELOAD_MODE": reload_mode}
    worker = [sys.executable, Path(__file__).with_name("worker.py"), tmp_path / "store"]
    log = tmp_path / "ranks.log"
    with log.open("w") as output:
        commands = [[*worker, str(rank), str(ranks), *folders] for rank in range(ranks)]
        processes = [subprocess.Popen(command, env=environment, stdout=output, stderr=output) for command in commands]
    try:
        statuses = [process.wait(timeout=1800) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert statuses == [0] * ranks, log.read_text()[-6000:]
