"""Quantization-aware training: the exported model computes what was trained."""

import copy
from unittest import mock

import blockscale
import peft
import pytest
import torch
import transformers
from any_family import TOKENS, exact_model, logits, token_errors
from family_sweep import assert_right
from recipe_model import relative_error


@torch.no_grad()
def rough_model(family):
    """No format holds its weights, and each matrix has a magnitude of its own."""
    model = exact_model(family)
    for weight in (one for one in model.parameters() if one.dim() > 1):
        weight.normal_(std=weight.std().item()).mul_(0.6 + 0.8 * torch.rand(*weight.shape[:-2], 1, 1))
    return model


def loss_of(model):
    output = model(input_ids=TOKENS, use_cache=False).logits
    return torch.nn.functional.cross_entropy(output[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "inkling_mm_model"])
def test_the_export_computes_what_was_trained(family, format, tmp_path):
    model = rough_model(family)
    unrounded, keys = logits(model), model.state_dict().keys()
    assert blockscale.prepare_qat(model, format) is model
    assert model.state_dict().keys() == keys
    assert token_errors(model, unrounded).median() > 1e-2
    optimizer, first = torch.optim.Adam(model.parameters(), 2e-3), loss_of(model).item()
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert loss_of(model) < first - 0.1
    trained = logits(model)
    assert_right(blockscale.quantize_model(model, format), trained)
    model.save_pretrained(tmp_path)
    assert_right(blockscale.from_pretrained(tmp_path), trained)


def test_gradients_are_those_of_the_rounded_weights():
    """These weights are exact, and a small change rounds back to them."""
    plain = exact_model("gpt_oss")
    model = blockscale.prepare_qat(copy.deepcopy(plain), "mxfp4", experts_only=True)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.experts.down_proj *= 0.99
    model.gradient_checkpointing_enable()
    for one in (plain, model):
        loss_of(one.train()).backward()
    for (name, got), want in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert relative_error(got.grad, want.grad) < 1e-5, name


def test_a_save_or_a_copy_keeps_the_unrounded_weights(tmp_path):
    model = rough_model("qwen3_moe")
    unrounded = logits(model)
    trained = logits(blockscale.prepare_qat(model, "nvfp4"))
    model.save_pretrained(tmp_path)
    assert_right(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), unrounded)
    assert_right(blockscale.from_pretrained(tmp_path, quantize="nvfp4"), trained)
    twin = copy.deepcopy(model)
    model.model.layers[0].self_attn.k_proj.weight.data *= 7.3  # It shares its global scale with q_proj.
    assert_right(blockscale.quantize_model(twin, "nvfp4"), trained)


@pytest.mark.parametrize(
    "options",
    [{"format": "mxfp4"}, {"experts_only": False}, {"search_scales": True}, {"dialect": "compressed-tensors"}],
)
def test_an_export_that_would_compute_something_else_is_refused(options):
    model = blockscale.prepare_qat(rough_model("qwen3_moe"), "nvfp4", experts_only=True)
    trained = logits(model)
    with pytest.raises(ValueError, match=r"prepare_qat's arguments: format='nvfp4'.*experts_only=True"):
        blockscale.quantize_model(model, **{"format": "nvfp4", "experts_only": True} | options)
    with pytest.raises(ValueError, match="prepared already"):
        blockscale.prepare_qat(model, "mxfp4")
    assert torch.equal(logits(model), trained)


def test_an_export_in_another_type_is_refused():
    model = blockscale.prepare_qat(rough_model("llama"), "mxfp4")
    loss_of(model).backward()
    with pytest.raises(ValueError, match=r"trained in torch\.float32, but is now torch\.bfloat16"):
        blockscale.quantize_model(model.bfloat16(), "mxfp4")


def test_a_prepared_model_takes_no_adapter_until_it_is_exported():
    model, config = (
        blockscale.prepare_qat(rough_model("qwen3_moe"), "mxfp4"),
        peft.LoraConfig(target_modules=["q_proj"]),
    )
    with pytest.raises(NotImplementedError, match="prepared for quantization-aware training"):
        peft.get_peft_model(model, config)
    trained = logits(model)
    assert_right(peft.get_peft_model(blockscale.quantize_model(model, "mxfp4"), config), trained)


def test_ctrl_c_inside_a_layer_loses_nothing():
    model = blockscale.prepare_qat(rough_model("llama"), "nvfp4")
    trained = logits(model)
    for then in (lambda: model, lambda: blockscale.quantize_model(model, "nvfp4")):
        hook = model.model.layers[1].self_attn.k_proj.register_forward_pre_hook(
            mock.Mock(side_effect=KeyboardInterrupt)
        )
        with pytest.raises(KeyboardInterrupt):
            logits(model)
        hook.remove()
        assert_right(then(), trained)
