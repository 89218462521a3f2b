"""Real trained models in each format, and the example that generates text."""

import json
import os
import subprocess
import sys

import blockscale
import pytest
import torch
import transformers
from command import ROOT, read_tensors
from command import blockscale as command
from huggingface_hub import snapshot_download
from plain_models import assert_same_logits, dequantized

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "format"),
    [
        (SMOL_LM, "nvfp4"),
        pytest.param(SMOL_LM, "mxfp4", marks=FULL),
        pytest.param(SMOL_LM, "mxfp8", marks=FULL),
        pytest.param(GRANITE, "nvfp4", marks=FULL),
    ],
)
def test_a_quantized_model_talks_sense_and_matches_plain_pytorch(tmp_path, name, format):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = blockscale.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(name), format)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0])

    model.save_pretrained(tmp_path / "saved")
    loaded = blockscale.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    assert_same_logits(loaded, dequantized(tmp_path / "saved", tmp_path), tokens)


def run_example(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_example_of_layers():
    assert "relative error" in run_example(ROOT / "examples/layers.py")


def test_the_example_generates_text():
    options = ["--quantize", "mxfp8", "--tokens", "4", "--device", "cpu"]
    assert "Paris" in run_example(ROOT / "examples/generate.py", SMOL_LM, *options)


@FULL
def test_the_example_generates_text_under_torchrun(tmp_path):
    source = snapshot_download(SMOL_LM, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
    command("quantize", source, tmp_path / "model", "--format", "mxfp8")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    options = ["--parallel", "tensor", "--tokens", "4", "--device", "cpu"]
    assert run_example(*torchrun, ROOT / "examples/generate.py", tmp_path / "model", *options).count("Paris") == 1


@FULL
def test_the_example_fine_tunes_packed_experts(tmp_path):
    options = ["--quantize", "nvfp4", "--steps", "4", "--context", "64", "--output", tmp_path]
    losses = json.loads(run_example(ROOT / "examples/finetune_lora.py", GRANITE, *options).splitlines()[-1])
    assert losses["after"] < losses["before"] - 0.05
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert any("experts.lora_B" in name and value.any() for name, value in read_tensors(tmp_path).items())
