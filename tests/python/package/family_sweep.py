"""Takes a tiny model through every step of Python's and the command's. Each is right, or names its cause."""

import copy
import re

import blockscale
import torch
from any_family import auto_class, logits, token_errors
from blockscale._transformers.grouped_experts import GroupedExperts
from command import attempt, read_config, read_tensors, relative_error, run_layer, seeded_states
from command import blockscale as command
from plain_models import assert_same_tensors

CAUSES = "common layout and call|has no place for|reads itself|no multiple of|no nn.Linear|transformers must"
BLOCK_NAMES = "mlp|block_sparse_moe|feed_forward|ffn|mixer|moe"


def assert_right(model, wanted):
    assert token_errors(model, wanted).max() < 2e-3


def assert_right_or_refused_by_transformers(auto, plain, format):
    """It decodes to BF16, which can tip a router's close choice, so the median token is judged."""
    half, folder = auto.from_pretrained(plain, dtype=torch.bfloat16), plain.with_name(f"{format}-bf16")
    blockscale.quantize_model(copy.deepcopy(half), format).save_pretrained(folder)
    try:
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        logits(model)
    except Exception:
        return "refused"
    assert not report["missing_keys"]
    assert token_errors(model, logits(half)).median() < 4e-2
    return "right"


def assert_saved_as_loaded(auto, folder, wanted):
    model = blockscale.from_pretrained(folder, model_class=auto)
    assert_right(model, wanted)
    model.save_pretrained(again := folder.with_name(f"{folder.name}-again"))
    assert_same_tensors(read_tensors(again), read_tensors(folder))
    assert read_config(again) == read_config(folder)


def how_experts_run(model):
    """None for a dense model."""
    for module in model.modules():
        if isinstance(module, GroupedExperts):
            return "grouped GEMMs"
        if isinstance(module, blockscale.MoE):
            activation = module._spec.activation()
            words = {
                "without a gate": not activation.gated,
                "clamped": activation.swiglu.limit < float("inf"),
                "weights on the input": activation.weights_on_input,
            }
            return ", ".join([f"fused: {activation.function}", *filter(words.get, words)])
    return None


@torch.no_grad()
def assert_layer_runs(model, folder, layer, scratch):
    """The command's output is that of transformers' own block, or of its experts."""
    states, routing = seeded_states(8, layer["hidden"]), {}
    name = rf"layers?\.{layer['layer']}\.({BLOCK_NAMES})"
    if layer["experts_alone"]:
        name = rf"layers?\.{layer['layer']}\.(\w+\.)?experts"
        routing = {"topk_ids": torch.arange(16).view(8, 2) % layer["experts"], "topk_weights": torch.rand(8, 2)}
    modules = ((path, module) for path, module in model.named_modules() if not re.search("visu|vision|audio", path))
    block = next(module for path, module in modules if re.search(f"{name}$", path))
    want = block(states, *routing.values()) if routing else block(states[None])
    got = run_layer(folder, scratch, states, "--layer", layer["layer"], **routing)
    assert relative_error(got, (want[0] if isinstance(want, tuple) else want).reshape(got.shape)) < 1e-4


def python_steps(model, plain, format):
    """How the experts run or why the model is refused, and what plain transformers makes of our files."""
    auto, wanted = auto_class(model.config), logits(model)
    try:
        packed = blockscale.quantize_model(auto.from_pretrained(plain), format)
    except (NotImplementedError, ValueError) as error:
        return {"refusal": re.search(CAUSES, str(error))[0]}
    assert_right(packed, wanted)
    assert packed.num_parameters() == model.num_parameters()
    packed.save_pretrained(saved := plain.with_name(format))
    assert_saved_as_loaded(auto, saved, wanted)
    streamed = blockscale.from_pretrained(plain, quantize=format)
    streamed.save_pretrained(plain.with_name(f"{format}-streamed"))
    assert_same_tensors(read_tensors(plain.with_name(f"{format}-streamed")), read_tensors(saved))
    reloaded = assert_right_or_refused_by_transformers(auto, plain, format)
    return {"experts": how_experts_run(packed), "transformers": reloaded}


def command_steps(model, plain, format):
    """What `run` takes of the model's last MoE layer."""
    auto, wanted, written = auto_class(model.config), logits(model), plain.with_name(f"command-{format}")
    if attempt("quantize", plain, written, "--format", format).returncode != 0:
        return "refused"
    try:
        assert_saved_as_loaded(auto, written, wanted)
    except NotImplementedError as error:
        assert re.search(CAUSES, str(error))
    command("dequantize", written, back := plain.with_name(f"back-{format}"), "--dtype", "f32")
    assert_right(auto.from_pretrained(back), wanted)
    assert command("verify", written, "--device", "cpu")["ok"]
    layers = [layer for layer in command("inspect", written)["layers"] if layer["kind"] == "moe"]
    if not layers or layers[-1]["cannot_run"]:
        return "GEMMs"
    assert_layer_runs(model, written, layers[-1], plain.parent)
    return "experts" if layers[-1]["experts_alone"] else "layer"


def sweep(model, format, scratch):
    """Returns what became of the steps."""
    if not (plain := scratch / "plain").exists():
        model.save_pretrained(plain)
    return python_steps(model, plain, format) | {"command": command_steps(model, plain, format)}
