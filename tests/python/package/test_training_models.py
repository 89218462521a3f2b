"""Whole models in MXFP8: which layers are swapped, and experts against a float64 model of the recipe."""

import copy
import io
import math
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from any_family import exact_model, logits, small_config, token_errors
from blockscale import nn
from layers import replayed
from recipe_model import ELEMENTS, along_rows, down_columns, relative_error


class RecipeProduct(torch.autograd.Function):
    """One expert's product."""

    @staticmethod
    def forward(ctx, rows, weight, element):
        ctx.rows, ctx.weight, ctx.element = rows, weight, element
        return (along_rows(rows) @ along_rows(weight).T).to(rows.dtype)

    @staticmethod
    def backward(ctx, grad):
        to_rows = along_rows(grad, ctx.element) @ down_columns(ctx.weight)
        return to_rows, down_columns(grad, ctx.element).T @ down_columns(ctx.rows), None


def by_the_recipe(experts, element, x, ids, weights):
    def product(rows, name, id):
        weight = getattr(experts, name)[id]
        output = RecipeProduct.apply(rows, weight.T if experts.is_transposed else weight, element)
        return output + getattr(experts, f"{name}_bias")[id] if experts.has_bias else output

    total = torch.zeros_like(x, dtype=torch.float64)
    for id in range(len(experts.down_proj)):
        tokens, slots = torch.where(ids == id)
        if len(tokens):
            inward = product(x[tokens], "gate_up_proj" if experts.has_gate else "up_proj", id)
            hidden = experts._apply_gate(inward) if experts.has_gate else experts.act_fn(inward)
            total = total.index_add(0, tokens, product(hidden, "down_proj", id).double() * weights[tokens, slots, None])
    return total


def step(experts, call, x, ids, weights, grad):
    experts.zero_grad()
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    output = call(x, ids, weights)
    output.backward(grad.to(output.dtype))
    found = {"output": output.detach(), "input": x.grad, "weights": weights.grad}
    return found | {name: value.grad for name, value in experts.named_parameters()}


def swapped_experts(family, **options):
    model = exact_model(family)
    path = next(name for name in nn.swap_linears(model, **options) if name.endswith(".experts"))
    for stack in model.get_submodule(path).parameters():
        stack.data += 0.02 * torch.randn_like(stack)
    return model.get_submodule(path)


def ragged_batch(device, dtype):
    """Expert 0 has over two blocks of rows, 2 has none, and some slots are dead."""
    ids = torch.tensor([0, 0, 0, 0, 1, 3, 3, -1, 4])[torch.randint(9, (90, 2))]
    x, grad = torch.randn(2, 90, 64) * torch.logspace(-1, 1, 90)[:, None]
    return x.to(device, dtype), ids.to(device), torch.rand(90, 2, device=device), grad.to(device, dtype)


@pytest.mark.parametrize(
    ("family", "fp8_format"), [("qwen3_moe", "E4M3"), ("gpt_oss", "E4M3"), ("nemotron_h", "HYBRID")]
)
@pytest.mark.parametrize(("fold", "tolerance"), [(False, 1e-3), (True, 1.5e-2)])
def test_experts_follow_the_recipe(device, family, fp8_format, fold, tolerance):
    """In float32, since every rounding moves some codes of the next product. So does what folding truncates."""
    if fold and device == "cpu":
        pytest.skip("only a GPU folds")
    experts = swapped_experts(family, fp8_format=fp8_format, fold=fold).to(device)
    batch = ragged_batch(device, torch.float32)
    got = step(experts, experts, *batch)
    want = step(experts, lambda *given: by_the_recipe(experts, ELEMENTS[fp8_format], *given), *batch)
    again = step(experts, experts, *batch)
    for name in want:
        assert relative_error(got[name], want[name]) <= tolerance, name
        assert torch.equal(got[name], again[name]), name
    assert not got["down_proj"][2].any()


def test_llama_4s_experts_follow_it_too():
    experts, (x, grad) = swapped_experts("llama4_text"), torch.randn(2, 4 * 41, 64)
    ids, ones = torch.arange(4).repeat_interleave(41)[:, None], torch.ones(4 * 41, 1)
    got = step(experts, lambda x, _, weights: experts(x) * weights, x, ids, ones, grad)
    vars(experts).update(is_transposed=True, has_bias=False, has_gate=True)
    experts._apply_gate = lambda both: experts.act_fn(both[:, :96]) * both[:, 96:]
    want = step(experts, lambda *given: by_the_recipe(experts, ELEMENTS["E4M3"], *given), x, ids, ones, grad)
    for name in want:
        assert relative_error(got[name], want[name]) <= 1e-3, name


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_graph_of_both_passes_follows_new_routing(family):
    experts = swapped_experts(family).to("cuda", torch.bfloat16)
    batch, later = ragged_batch("cuda", torch.bfloat16), ragged_batch("cuda", torch.bfloat16)
    got = replayed(lambda: step(experts, experts, *batch), batch, later)
    for name, want in step(experts, experts, *later).items():
        assert torch.equal(got[name], want), name


def test_experts_read_nothing_on_the_host():
    """A whole graph has no place for such a read."""
    experts, batch = swapped_experts("gpt_oss").bfloat16(), ragged_batch("cpu", torch.bfloat16)
    got = step(experts, torch.compile(experts, fullgraph=True, backend="aot_eager"), *batch)
    for name, want in step(experts, experts, *batch).items():
        assert relative_error(got[name], want.double()) <= 1e-2, name


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3", "afmoe"])
def test_a_model_is_swapped_but_for_its_routers_and_head(family):
    model = exact_model(family)
    wanted, parameters = logits(model), dict(model.named_parameters())
    names = nn.swap_linears(model)
    assert dict(model.named_parameters()).keys() == parameters.keys()
    left = {name for name, value in parameters.items() if value.dim() > 1 and name.rpartition(".")[0] not in names}
    assert {name.split(".")[-2] for name in left} - {"router", "gate"} == {"embed_tokens", "lm_head"}
    assert not any("router" in name or name.endswith(".gate") for name in names)
    assert nn.swap_linears(model) == []
    assert 1e-3 < token_errors(model, wanted).median() < 0.25
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(logits(twin), logits(model))
    with nn.unquantized(model):
        assert torch.equal(logits(model), wanted)
    assert not torch.equal(logits(model), wanted)


def held_out_loss_after_training(model, steps, device):
    """On the bytes of Python's language reference."""
    windows = torch.tensor(list("\n".join(topics.values()).encode()), device=device).unfold(0, 64, 64)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for batch in windows[256:].split(16)[:steps]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return model(windows[:256], labels=windows[:256]).loss.item()


@pytest.mark.full
def test_experts_learn_real_text_as_unquantized_ones_do(device):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(
        small_config(transformers.Qwen3MoeConfig, num_hidden_layers=2)
    )
    ours = copy.deepcopy(plain)
    nn.swap_linears(ours)
    want, got = (held_out_loss_after_training(model.to(device), 600, device) for model in (plain, ours))
    assert got != want < 2
    assert got == pytest.approx(want, rel=0.01)


def test_another_model_keeps_only_what_is_plainly_a_router_or_a_head():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in ("gate", "output", "router", "lm_head")})
    assert nn.swap_linears(model) == ["gate", "output"]
    assert nn.swap_linears(model["lm_head"]) == [""]


def test_skip_is_read_as_ignore_is():
    with pytest.warns(UserWarning, match="skip has 'lm_haed'"):
        names = nn.swap_linears(exact_model("qwen3_moe"), skip=["model.layers.0", "*.self_attn", "lm_haed"])
    assert names == [f"model.layers.{layer}.mlp.experts" for layer in (1, 2, 3)]


def test_experts_that_cannot_be_swapped_get_a_warning():
    with pytest.warns(UserWarning, match="4 modules of experts do not train in MXFP8.*no multiple of 32"):
        nn.swap_linears(exact_model("qwen3_moe", moe_intermediate_size=48))


def test_a_model_with_a_device_map_is_swapped_too(tmp_path):
    """accelerate's hooks hold each module's old forward."""
    model = exact_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    hooked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert nn.swap_linears(hooked) == nn.swap_linears(model)
    assert torch.equal(logits(hooked), logits(model))
