"""Every family of transformers, tiny, through every step. docs/families.md must say what becomes of each."""

import blockscale
import pytest
import torch
import transformers
from any_family import TOKENS, all_families, exact_model, logits, token_errors
from blockscale._transformers.experts import is_experts
from command import read_config
from family_sweep import sweep
from family_table import documented_row, row_of, sound_model
from layers import assert_close

MOST_SERVED = """gpt_oss qwen3_moe deepseek_v3 qwen3_5_moe qwen3_next qwen3_vl_moe qwen4_exp glm4_moe glm_moe_dsa
    glm5_next kimi_k25 minimax_m2 minimax_m3_vl deepseek_v32 deepseek_v4 nemotron_h llama4 gemma4 mistral4 step3p7
    inkling_mm_model laguna"""


@pytest.mark.parametrize("family", MOST_SERVED.split())
def test_a_most_served_family(tmp_path, family):
    outcomes = sweep(exact_model(family), "nvfp4", tmp_path)
    assert outcomes["experts"].startswith("fused")
    assert outcomes["command"] in ("layer", "experts")
    assert row_of(family, outcomes) == documented_row(family)


@pytest.mark.filterwarnings("ignore:.*stay unquantized")
@pytest.mark.parametrize(
    ("family", "format", "outcome"),
    [
        ("llama", "mxfp8", "right"),
        ("llava", "nvfp4", "right"),  # Its modules have other names in memory than in the files.
        ("mixtral", "mxfp4", "right"),
        ("granitemoe", "mxfp8", "refused"),  # transformers reads its experts only as stacks.
        ("laguna", "mxfp4", "right"),  # Its renamings cannot be reversed.
        ("hrm_text", "nvfp4", "refused"),  # Its files join Q, K and V.
        ("lfm2_moe", "mxfp4", "right"),  # Its activation is a function, not a module.
        ("jetmoe", "nvfp4", "common layout and call"),
    ],
)
def test_what_transformers_makes_of_a_family_of_each_kind(tmp_path, family, format, outcome):
    outcomes = sweep(exact_model(family), format, tmp_path)
    assert (outcomes.get("refusal") or outcomes["transformers"]) == outcome


@pytest.mark.parametrize("family", ["mixtral", "step3p7", "inkling_mm_model", "minimax_m3_vl", "qwen3_moe"])
def test_files_with_the_names_that_transformers_has_in_memory(tmp_path, family):
    model = exact_model(family)
    model.save_pretrained(tmp_path / "plain", save_original_format=False)
    outcomes = sweep(model, "mxfp4", tmp_path)
    assert outcomes["command"] in ("layer", "experts")
    assert outcomes["transformers"] == "right" or family != "qwen3_moe"
    dialect = read_config(tmp_path / "command-mxfp4")["quantization_config"]["quant_method"]
    assert dialect == ("compressed-tensors" if family == "qwen3_moe" else "modelopt")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", all_families())
def test_every_family(tmp_path, family):
    try:
        model = sound_model(family, tmp_path)
    except Exception as error:
        pytest.skip(f"transformers {transformers.__version__} has no tiny model that survives a save: {type(error)}")
    if family.startswith("aria") and not any(map(is_experts, model.modules())):
        pytest.skip(f"transformers {transformers.__version__} does not yet hold its experts in the common layout")
    if any(
        len(one.gate_up_proj) != len(one.down_proj)
        for one in model.modules()
        if "LongcatFlashExp" in type(one).__name__
    ):
        # Older transformers gives its identity experts a gate and an up matrix.
        with pytest.raises(NotImplementedError, match="do not pair"):
            blockscale.quantize_model(model, "nvfp4")
        return
    assert row_of(family, sweep(model, "nvfp4", tmp_path)) == documented_row(family), "run make family-table"
    for format in ("mxfp4", "mxfp8"):
        sweep(model, format, tmp_path)


def test_deepseek_v4_in_16_bits(tmp_path):
    plain = exact_model("deepseek_v4")
    plain.save_pretrained(tmp_path)
    model = blockscale.from_pretrained(tmp_path, quantize="nvfp4", dtype=torch.bfloat16)
    assert token_errors(model, logits(plain)).median() < 4e-2


def assert_replays_in_a_graph(layer, arguments):
    """With its tokens in another order, so that the routing differs from the captured one."""
    inputs = [argument.clone() for argument in arguments]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    for input in inputs:
        input.copy_(input.flip(0))
    graph.replay()
    assert torch.equal(output, layer(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("family", MOST_SERVED.split())
@torch.no_grad()
def test_a_most_served_family_on_a_gpu(tmp_path, family):
    """BF16 can tip a router's close choice. So the median token is judged, and each layer on its own routing."""
    plain = exact_model(family)
    plain.save_pretrained(tmp_path)
    on_cpu = blockscale.from_pretrained(tmp_path, quantize="nvfp4")
    model, calls = blockscale.from_pretrained(tmp_path, quantize="nvfp4", device="cuda"), {}
    for path, module in model.named_modules():
        if isinstance(module, blockscale.MoE):
            module.register_forward_pre_hook(
                lambda _, *given, path=path: calls.update({path: [*given[0], *given[1].values()]}), with_kwargs=True
            )
    got, want = model(input_ids=TOKENS.cuda(), use_cache=False).logits.cpu().double(), logits(plain)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 4e-2
    assert calls
    for path, arguments in calls.copy().items():
        layer = model.get_submodule(path)
        in_float = [one.cpu().float() if one.is_floating_point() else one.cpu() for one in arguments]
        assert_close(layer(*arguments), on_cpu.get_submodule(path)(*in_float).double())
        assert_replays_in_a_graph(layer, arguments)
