"""PEFT's LoRA on packed layers, against the same adapter on the unquantized model, whose weights are the same."""

import copy
import io
import subprocess
import sys
import weakref
from unittest import mock

import blockscale
import peft
import pytest
import torch
import transformers
from any_family import TOKENS, exact_model, logits, token_errors
from blockscale._packed_module import PackedModule
from command import read_config, read_tensors
from family_sweep import assert_right
from plain_models import assert_same_tensors
from recipe_model import relative_error
from safetensors.torch import save_file

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# Between them they have every layout of the stacks, and every way in which a block calls its experts.
FAMILIES = {
    "qwen3_moe": ({}, STACKS),
    "gpt_oss": ({"intermediate_size": 64}, STACKS),  # Its down matrices are square, so no shape tells their way.
    "llama4_text": ({}, STACKS),
    "nemotron_h": ({}, ["experts.up_proj", "experts.down_proj"]),
    "inkling_mm_model": ({}, [*STACKS, "shared_experts.gate_proj", "shared_experts.down_proj"]),
    "mixtral": ({"hidden_act": "mish"}, STACKS),
}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options))


def pair(family, format="nvfp4", **options):
    """The unquantized model and the packed one, with the same adapter."""
    changes, stacks = FAMILIES.get(family, ({}, None))
    options = {"target_modules": ["q_proj", "o_proj"], "target_parameters": stacks} | options
    plain = exact_model(family, **changes)
    packed = blockscale.quantize_model(copy.deepcopy(plain), format)
    plain, packed = adapted(plain, **options), adapted(packed, **options)
    assert not peft.set_peft_model_state_dict(packed, peft.get_peft_model_state_dict(plain)).unexpected_keys
    return plain, packed


def trainable(model):
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def gradients(model):
    model.zero_grad()
    output = model(input_ids=TOKENS.to(model.device), use_cache=False).logits
    torch.nn.functional.cross_entropy(output.flatten(0, 1).float(), TOKENS.flatten().to(model.device)).backward()
    return {name: value.grad for name, value in trainable(model).items() if value.grad is not None}


def packed_bytes(model):
    return sum(module.packed.nbytes for module in model.modules() if isinstance(module, PackedModule))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_the_unquantized_models(family):
    plain, packed = pair(family)
    assert_right(packed, logits(plain))
    got, want = gradients(packed), gradients(plain)
    assert got.keys() == want.keys()
    assert any("experts" in name for name in want)
    for name in want:
        assert relative_error(got[name], want[name]) < 1e-4, name
    assert_same_tensors(gradients(packed), {name: value.clone() for name, value in got.items()})
    with plain.disable_adapter(), packed.disable_adapter():
        bare = logits(plain)
        assert_right(packed, bare)
    assert token_errors(packed, bare).median() > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_on_a_gpu(family):
    """BF16 can tip a router's close choice, so the median tensor is judged, beside the unquantized model in BF16."""
    plain, packed = pair(family)
    want = copy.deepcopy(gradients(plain))

    def median_error(model):
        got = gradients(model)
        return torch.tensor([relative_error(got[name].cpu(), want[name]) for name in want]).median()

    assert median_error(packed.to(torch.bfloat16).cuda()) < median_error(plain.to(torch.bfloat16)) + 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("stacks", [STACKS, None])
def test_training_on_a_gpu_follows_the_unquantized_run(stacks):
    """Experts without adapters stay fused."""

    def losses(model):
        model, tokens, found = model.to(torch.bfloat16).cuda(), TOKENS.cuda(), []
        optimizer = torch.optim.AdamW(trainable(model).values(), 3e-3)
        for _ in range(12):
            optimizer.zero_grad()
            (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
            optimizer.step()
            found.append(loss.item())
        return found

    want, got = map(losses, pair("qwen3_moe", init_lora_weights=True, target_parameters=stacks))
    assert want[-1] < 0.97 * want[0]
    assert got == pytest.approx(want, rel=0.01)


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"], "all-linear", r".*layers\.1\..*_proj"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_same_layers_are_chosen_as_in_the_unquantized_model(family, targets):
    if family == "deepseek_v3" and not isinstance(targets, str):
        targets = ["o_proj", "gate_proj", "up_proj"]  # PEFT turns these into the experts' stack too.
    plain, packed = pair(family, "mxfp4", target_modules=targets, task_type="CAUSAL_LM")
    assert {name: value.shape for name, value in trainable(packed).items()} == {
        name: value.shape for name, value in trainable(plain).items()
    }
    assert_right(packed, logits(plain))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_adapters_go_both_ways_through_files(family, tmp_path, monkeypatch):
    plain, packed = pair(family, "mxfp4")
    plain.save_pretrained(tmp_path / "theirs")
    copy.deepcopy(packed).unload().save_pretrained(tmp_path / "base")
    monkeypatch.setattr(PackedModule, "_spell", spell := mock.Mock(return_value={}))
    packed.save_pretrained(tmp_path / "ours")
    assert_same_tensors(read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs"))

    wanted = logits(plain)
    for options in ({}, {"low_cpu_mem_usage": True}):
        base = blockscale.from_pretrained(tmp_path / "base")
        assert_right(peft.PeftModel.from_pretrained(base, tmp_path / "theirs", **options), wanted)
    model = blockscale.from_pretrained(tmp_path / "base")
    model.load_adapter(str(tmp_path / "theirs"))  # This is transformers' own way.
    assert_right(model, wanted)
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "theirs"))
    assert not spell.called  # Neither saving nor loading has unpacked the weights into a state dict.


def test_adapted_experts_compile_with_their_gradients():
    experts = pair("gpt_oss")[1].get_base_model().model.layers[0].mlp.experts
    x, ids, weights = torch.randn(20, 64, requires_grad=True), torch.randint(-1, 4, (20, 2)), torch.rand(20, 2)
    leaves = [x, *trainable(experts).values()]
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    got, want = (torch.autograd.grad(one(x, ids, weights).square().sum(), leaves) for one in (compiled, experts))
    assert max(map(relative_error, got, want)) < 2e-2  # The compiler takes the adapters' products only in BF16.


def test_two_adapters_at_once():
    models = pair("gpt_oss")
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", lora(r=3, target_modules=["k_proj", "q_proj"], target_parameters=STACKS))
    plain, packed = models
    state = peft.get_peft_model_state_dict(plain, adapter_name="second")
    peft.set_peft_model_state_dict(packed, state, adapter_name="second")
    for active in ("second", ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_right(packed, logits(plain))


def test_the_weights_are_held_once_and_come_back_as_they_were():
    model = blockscale.quantize_model(exact_model("gpt_oss"), "mxfp4")
    before, size = model.state_dict(), packed_bytes(model)
    fused = weakref.ref(model.model.layers[0].mlp.experts.packed)
    tuned = adapted(model, target_modules=["q_proj"], target_parameters=STACKS)
    assert fused() is None
    assert packed_bytes(tuned) == pytest.approx(size, rel=0.1)
    assert type(tuned.unload().model.layers[0].mlp.experts) is blockscale.MoE
    assert_same_tensors(model.state_dict(), before)


def test_an_adapted_model_is_copied_pickled_and_reloaded_from_its_state():
    plain, packed = pair("gpt_oss", "mxfp4")
    torch.save(packed, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(packed), torch.load(file, weights_only=False)):
        twin.load_state_dict(packed.state_dict())
        assert_right(twin, logits(plain))


@pytest.mark.parametrize("targets", [["q_proj"], r".*\.(self_attn|shared_expert)\..*_proj"], ids=["some", "all"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "mixtral"])
def test_merging_gives_unquantized_layers_that_save_and_quantize(family, targets, tmp_path):
    plain, packed = pair(family, "nvfp4", target_modules=targets)
    wanted = logits(plain)
    plain.save_pretrained(tmp_path / "adapter")
    packed.unload().save_pretrained(tmp_path / "base")
    tuned = peft.PeftModel.from_pretrained(blockscale.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    with pytest.raises(NotImplementedError, match="holds PEFT's layers"):
        tuned.get_base_model().save_pretrained(tmp_path / "refused")
    merged = tuned.merge_and_unload()
    assert_right(merged, wanted)

    merged.save_pretrained(tmp_path / "merged")
    assert ("quantization_config" in read_config(tmp_path / "merged")) == (packed_bytes(merged) > 0)
    load = blockscale.from_pretrained if packed_bytes(merged) else transformers.AutoModelForCausalLM.from_pretrained
    assert_right(load(tmp_path / "merged"), wanted)
    with pytest.raises(ValueError, match="merged into nvfp4 weights, and rounding them to mxfp4 would lose"):
        blockscale.quantize_model(merged, "mxfp4")
    blockscale.quantize_model(merged, "mxfp8").save_pretrained(tmp_path / "mxfp8")
    assert token_errors(merged, wanted).median() < 0.15
    assert_right(blockscale.from_pretrained(tmp_path / "mxfp8"), logits(merged))


def test_merging_into_packed_weights_is_refused_before_any_plain_layer_is_merged():
    model = blockscale.quantize_model(exact_model("gpt_oss"), "mxfp4", experts_only=True)
    wanted = logits(model)
    tuned = adapted(model, target_modules=["q_proj"], target_parameters=STACKS)
    with pytest.raises(NotImplementedError, match="rounding would lose"):
        tuned.merge_adapter()
    assert torch.equal(logits(tuned.unload()), wanted)


@pytest.mark.parametrize("stacks", [None, STACKS])
@pytest.mark.parametrize("load", [peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)])
def test_an_adapter_whose_experts_have_other_names_is_refused_whole(load, stacks, tmp_path):
    adapted(exact_model("gpt_oss"), target_modules=["q_proj"], target_parameters=stacks).save_pretrained(tmp_path / "a")
    stray = {"base_model.model.model.layers.2.mlp.experts.down_projs.0.lora_A.weight": torch.ones(4, 64)}
    save_file(read_tensors(tmp_path / "a") | stray, tmp_path / "a/adapter_model.safetensors")
    model = blockscale.quantize_model(exact_model("gpt_oss"), "mxfp4")
    modules = list(model.modules())
    with pytest.raises(NotImplementedError, match=r"experts\.down_projs\.0\.lora_A.* is an adapter's"):
        load(model, str(tmp_path / "a"))
    assert list(model.modules()) == modules
    model.save_pretrained(tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").exists()


def test_an_interrupted_repacking_is_finished_at_the_first_call(monkeypatch):
    plain, model = exact_model("qwen3_moe"), blockscale.quantize_model(exact_model("qwen3_moe"), "nvfp4")
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(blockscale.GroupedLinear, "_set_parts", mock.Mock(side_effect=torch.OutOfMemoryError))
        adapted(model, target_modules=[], target_parameters=STACKS)
    assert_right(model, logits(adapted(plain, target_modules=[], target_parameters=STACKS)))


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_the_rest_is_quantized_beside_adapted_experts(family, format, tmp_path):
    model = blockscale.quantize_model(exact_model(family), format, experts_only=True)
    bare, tuned = logits(model), adapted(model, target_modules=["q_proj"], target_parameters=STACKS)
    wanted = logits(tuned)
    assert_right(blockscale.quantize_model(tuned, "mxfp8"), wanted)
    tuned.unload().save_pretrained(tmp_path)
    assert_right(blockscale.from_pretrained(tmp_path), bare)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_model_that_holds_adapters_is_quantized_around_them(family):
    model = adapted(
        exact_model(family), r=32, target_modules=["q_proj"], target_parameters=STACKS, modules_to_save=["o_proj"]
    )
    wanted, before = logits(model), trainable(model)
    assert blockscale.quantize_model(model, "nvfp4") is model
    attention = model.get_base_model().model.layers[0].self_attn
    assert type(attention.q_proj.base_layer) is type(attention.k_proj) is blockscale.QuantLinear
    assert not any(value.dim() == 3 for value in model.parameters())
    assert trainable(model).keys() == before.keys() == gradients(model).keys()
    assert_right(model, wanted)


def test_an_adapter_that_needs_its_layers_weights_keeps_them_from_being_packed():
    model = adapted(exact_model("llama"), target_modules=["q_proj"], use_dora=True)
    wanted = logits(model)
    with pytest.raises(NotImplementedError, match="q_proj takes only plain LoRA"):
        blockscale.quantize_model(model, "mxfp4")
    assert packed_bytes(model) == 0
    assert_right(blockscale.quantize_model(model, "mxfp4", ignore=["*.q_proj"]), wanted)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lora(target_modules=["q_proj"], use_dora=True), "only plain LoRA"),
        (lora(target_modules=["q_proj"], init_lora_weights="olora"), "init_lora_weights='olora'"),
        (lora(target_modules=["q_proj"], bias="all"), "cannot train its bias"),
        (lora(target_modules=["q_proj"], modules_to_save=["mlp"]), "modules_to_save"),
        (lora(target_modules=[], target_parameters=["q_proj.weight"]), "by target_modules"),
        (lora(target_modules=[], target_parameters=["down_proj_bias"]), "not on down_proj_bias"),
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "takes only LoRA"),
    ],
)
def test_an_adapter_that_is_refused_leaves_the_model_as_it_was(config, words):
    model = blockscale.quantize_model(exact_model("gpt_oss"), "nvfp4", ignore=["model.layers.0"])
    wanted, modules, parameters = logits(model), list(model.modules()), trainable(model)
    with pytest.raises(NotImplementedError, match=f"layers.1.* is packed, and .*{words}"):
        peft.get_peft_model(model, config)
    assert list(model.modules()) == modules
    assert trainable(model).keys() == parameters.keys()
    assert torch.equal(logits(model), wanted)


def test_any_method_still_serves_the_plain_layers():
    plain = exact_model("gpt_oss")
    packed = blockscale.quantize_model(copy.deepcopy(plain), "mxfp4", experts_only=True)
    options = {"target_modules": ["q_proj"], "init_lora_weights": "olora", "use_dora": True}
    assert_right(adapted(packed, **options), logits(adapted(plain, **options)))


def train(model, folder, resume=None, **options):
    rows = torch.randint(8, 40, (8, 12), generator=torch.Generator().manual_seed(0))
    settings = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **settings, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_trainer_follows_the_unquantized_run_and_resumes(tmp_path):
    options = {"init_lora_weights": True, "task_type": "CAUSAL_LM"}
    plain, packed = pair("gpt_oss", **options)
    losses = train(packed, tmp_path / "ours", gradient_checkpointing=True)
    assert losses[-1] < 0.95 * losses[0]
    assert losses == pytest.approx(train(plain, tmp_path / "theirs"), rel=1e-3)
    resumed = pair("gpt_oss", **options)[1]
    assert train(resumed, tmp_path / "again", tmp_path / "ours/checkpoint-4") == pytest.approx(losses, rel=1e-4)


def test_a_model_prepared_for_kbit_training_trains_under_autocast():
    plain = exact_model("qwen3_moe", torch.bfloat16)
    model = peft.prepare_model_for_kbit_training(blockscale.quantize_model(plain, "nvfp4"))
    model = adapted(model, target_modules="all-linear")
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(model)
    assert found.keys() == trainable(model).keys()
    assert all(value.isfinite().all() and value.any() for value in found.values())


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_new_head_is_added_trained_and_saved(tmp_path, is_quantized):
    model = exact_model("qwen3_moe")
    (blockscale.quantize_model(model, "nvfp4") if is_quantized else model).save_pretrained(tmp_path / "base")
    options = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    options |= {} if is_quantized else {"quantize": "nvfp4"}
    classifier = blockscale.from_pretrained(tmp_path / "base", **options)
    assert classifier.score.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.3)
    classifier.save_pretrained(tmp_path / "classifier")
    assert "score" in read_config(tmp_path / "classifier")["quantization_config"]["ignore"]
    assert torch.equal(logits(blockscale.from_pretrained(tmp_path / "classifier")), logits(classifier))

    tuned = adapted(classifier, target_modules="all-linear", task_type="SEQ_CLS")
    tuned(input_ids=TOKENS, labels=torch.tensor([0, 2])).loss.backward()
    assert all(value.grad is not None for value in trainable(tuned).values())
    tuned.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        blockscale.from_pretrained(tmp_path / "base", **options), tmp_path / "adapter"
    )
    assert torch.equal(logits(again), logits(tuned))


def test_a_head_that_the_checkpoint_should_have_is_never_made_up(damaged):
    with pytest.raises(ValueError, match=r"no tensor for lm_head\.weight"):
        blockscale.from_pretrained(damaged({"lm_head.weight": None}, {"architectures": ["Other"]}))


@pytest.mark.parametrize("modules", ["blockscale, peft", "peft, blockscale"])
def test_either_package_may_be_imported_first(modules):
    script = (
        f"import torch, {modules}; layer = blockscale.QuantLinear.from_linear(torch.nn.Linear(32, 8), 'mxfp4');"
        "model = peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(target_modules='all-linear'));"
        "model(torch.ones(2, 32)).sum().backward(); assert model.base_model.model[0].lora_B.default.weight.grad.any()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
