"""The benchmarks of whole models, on tiny shapes and the CPU."""

import pytest

from bench.models import generate, lora, serve
from bench.models.check import Sample, Verdict, check
from bench.models.seeded import config_of
from bench.report import training

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 300, "num_attention_heads": 4, "head_dim": 16}
TINY |= {"num_key_value_heads": 2}
SHAPES = {
    "gpt-oss-20b": TINY | {"num_local_experts": 8, "intermediate_size": 64, "sliding_window": 16},
    "qwen3-30b": TINY | {"num_experts": 16, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_seeded_checkpoint_loads_and_passes_the_check_that_its_control_fails(tmp_path, name):
    config = config_of(name, **SHAPES[name])
    rows = {
        (row["suite"], row["case"]): row for row in generate.measure(name, config, tmp_path, "cpu", 1, long_prompt=300)
    }
    assert len(rows) == 4 and rows["pack", name]["bytes"] < rows["load", name]["checkpoint_bytes"]
    assert rows["generate", f"{name}/prefill"]["experts_used"] == (8 if name == "gpt-oss-20b" else 16)
    assert not check(config, {"flat": Sample([list(range(40))], [[-5.7] * 30])}, "cpu")["flat"].is_right


@pytest.mark.parametrize("name", SHAPES)
def test_a_lora_step_learns_and_is_reported(tmp_path, name):
    row = lora.measure(name, config_of(name, **SHAPES[name]), tmp_path, "cpu", 2, tokens=40)
    assert row["trained_parameters"] > 2 * 8 * lora.RANK * 64  # The experts' adapters are among them.
    text = training.lora({"device": "", "rows": [row | {"peak_allocated_bytes": 2e9, "peak_reserved_bytes": 3e9}]})
    assert f"| {name}, 40 tokens, rank 16 |" in text and "| 2.0 | 3.0 |" in text


def test_an_engine_whose_output_is_wrong_gets_no_time():
    cell, times = ("decode", 1), {"blockscale": [5, 1, 2], "vllm": [4, 4, 9], "vllm_marlin": [1, 1, 1]}
    figures = {
        one: {"rounds": [{cell: us} for us in own], "gpu_us": {cell: own[0]}, "load_us": 7}
        for one, own in times.items()
    }
    verdicts = {(one, cell): Verdict(0.4 if one == "vllm_marlin" else 0.02, 0.5, 4) for one in times}
    step, load = serve.rows_of("model", figures, verdicts, {})
    assert (step["us"], step["peers_us"], step["peers_gpu_us"]) == (2, {"vllm": 4}, {"vllm": 4})
    assert list(load["not_measured"]) == ["vllm_marlin"]
