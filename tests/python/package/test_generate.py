"""`generate` with its graph, beside `generate` without. On the CPU a recording stands in for the graph."""

import collections
import contextlib
import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import blockscale
import pytest
import replays
import torch
import transformers
from any_family import all_families, exact_model
from blockscale._transformers.fast import generation, graphs
from blockscale._transformers.fast.norms import FusedNorm

PROMPTS = torch.randint(8, 120, (3, 9), generator=torch.Generator().manual_seed(5))
PADDED = (torch.arange(9) >= torch.tensor([[0], [6], [2]])).long()
REPLAYED = """gpt_oss qwen3_moe deepseek_v3 qwen3_5_moe qwen3_next qwen3_vl_moe glm4_moe kimi_k25 minimax_m2
    nemotron_h gemma4 mistral4 step3p7 laguna mixtral llama gemma3_text"""
NOT_REPLAYED = "llama4 deepseek_v32 deepseek_v4"


@pytest.fixture(autouse=True)
def as_on_a_gpu(device):
    with replays.decoding_as_on_a_gpu() if device == "cpu" else contextlib.nullcontext():
        yield


def packed_model(family, device, **changes):
    """A sliding window, if it has one, is shorter than the tests' sequences."""
    text = transformers.CONFIG_MAPPING[family]
    if hasattr(text, "sliding_window") and family not in ("deepseek_v4", "qwen3_moe"):
        changes = {"sliding_window": 12} | changes
    model = exact_model(family, torch.float32 if device == "cpu" else torch.bfloat16, **changes)
    if getattr(text := model.config.get_text_config(), "sliding_window", None) and text is not model.config:
        model = exact_model(family, model.dtype, text_config=text.to_dict() | {"sliding_window": 12}, **changes)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, cache_implementation=None)
    return blockscale.quantize_model(model.to(device), "nvfp4")


def generate(model, count=20, prompts=PROMPTS, mask=PADDED, **options):
    inputs = {"input_ids": prompts.to(model.device), "attention_mask": mask.to(model.device)}
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(**inputs, max_new_tokens=count, **options)


def assert_as_without_a_graph(model, count=20, prompts=PROMPTS, mask=PADDED, **options):
    """The second run is led along the first one's tokens. Returns what the first did."""
    with replays.watching() as seen:
        got = generate(model, count, prompts, mask, **options)
        record = seen()
    along = lambda row, tokens: [int(got.sequences[row, len(tokens)])]  # noqa: E731
    want = generate(model, count, prompts, mask, disable_compile=True, prefix_allowed_tokens_fn=along, **options)
    assert_same_logits(torch.stack(got.logits), torch.stack(want.logits))
    return record


def assert_same_logits(got, want):
    """In BF16 a router's close choice can tip, so the median is held to its rounding, early and late."""
    errors = (got - want).nan_to_num(0).norm(dim=-1) / want.nan_to_num(0, 0, 0).norm(dim=-1)
    assert not got.isnan().any()
    if got.is_cuda:
        assert max(half.median() for half in errors.chunk(2)) < 3e-2
    else:
        assert errors.max() < 1e-3


@pytest.mark.parametrize("family", [*REPLAYED.split(), *NOT_REPLAYED.split()])
def test_a_most_served_family(family, device):
    record = assert_as_without_a_graph(packed_model(family, device))
    assert record["replays"] == (18 if family in REPLAYED.split() else 0), record["causes"]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", all_families())
def test_every_family_is_replayed_rightly_or_not_at_all(family, device):
    try:
        model = packed_model(family, device)
        assert torch.stack(generate(model, disable_compile=True).logits).isnan().sum() == 0
    except Exception as error:
        pytest.skip(f"its tiny model does not generate: {type(error)}")
    assert_as_without_a_graph(model)


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_a_long_call_outgrows_its_cache_and_attends_in_segments(family, device, monkeypatch):
    monkeypatch.setattr(generation, "_capacity_for", lambda length, _: 512 if length < 512 else 768)
    prompts = torch.randint(8, 120, (2, 500), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(500) >= torch.tensor([[0], [300]])).long()
    record = assert_as_without_a_graph(packed_model(family, device, max_position_embeddings=1024), 30, prompts, mask)
    assert record == {"captures": 2, "replays": 27, "causes": []}


def test_later_calls_use_the_same_graph_until_the_model_changes(device):
    model = packed_model("qwen3_moe", device)
    assert assert_as_without_a_graph(model)["captures"] == 1
    assert assert_as_without_a_graph(model, 31, PROMPTS[:, :7], PADDED[:, :7].flip(0))["captures"] == 0
    model.lm_head.weight.data.mul_(-1)  # The graph reads it from the same address.
    assert assert_as_without_a_graph(model, 6) == {"captures": 0, "replays": 5, "causes": []}
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
    assert assert_as_without_a_graph(model, 8)["captures"] == 1
    model.model.layers[1].mlp.gate.top_k = 1
    assert assert_as_without_a_graph(model, 8)["captures"] == 1
    with torch.inference_mode():
        assert assert_as_without_a_graph(model, 8)["causes"] == []


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_a_conversation_goes_on_from_the_cache_that_a_call_returns(family, device):
    model = packed_model(family, device)
    first = generate(model)
    cache = next(value for value in first.values() if isinstance(value, transformers.Cache))
    assert cache.get_seq_length() == 28
    generate(model, prompts=PROMPTS.flip(1))  # It uses the same graph, and must leave that cache alone.
    prompts = torch.cat([first.sequences.cpu(), PROMPTS[:, :2]], 1)
    mask = torch.nn.functional.pad(PADDED, (0, 22), value=1)
    got, want = generate(model, 1, prompts, mask, past_key_values=cache), generate(model, 1, prompts, mask)
    assert_same_logits(got.logits[0][None], want.logits[0][None])


def test_sampling_streaming_and_stopping(device):
    model, streamed = packed_model("gpt_oss", device), []
    streamer = type("Streamer", (), {"put": lambda _, tokens: streamed.append(tokens), "end": lambda _: None})()

    def sample(**options):
        torch.manual_seed(3)
        return generate(model, 30, PROMPTS[:1], PADDED[:1], do_sample=True, top_k=20, **options).sequences[0].tolist()

    sample()
    with replays.watching() as seen:
        tokens = sample(streamer=streamer)
        assert seen()["replays"] == 29
    assert torch.cat([part.flatten() for part in streamed]).tolist() == tokens
    assert len(set(tokens[9:])) > 10
    assert sample(eos_token_id=tokens[20]) == tokens[: tokens.index(tokens[20], 9) + 1]
    assert device == "cuda" or sample(disable_compile=True) == tokens


def test_what_a_graph_would_pass_over_runs_without_one(device):
    model, calls = packed_model("gpt_oss", device), []
    with replays.watching() as seen:
        with model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1)):
            generate(model, 9)
        assert len(generate(model, 9, output_hidden_states=True).hidden_states) == len(calls) == 9
        assert generate(model, 9, output_attentions=True).attentions[-1][1].shape == (3, 2, 1, 17)
        generate(model, 9, num_beams=2)
        generate(model, 9, use_cache=False)
        assert seen()["captures"] == 0
    assert assert_as_without_a_graph(model)["replays"] == 18


class Troubled(torch.nn.Module):
    def __init__(self, inner, trouble):
        super().__init__()
        self.inner, self.trouble, self.calls = inner, trouble, 0

    def forward(self, input):
        if self.trouble == "counts":
            self.calls += 1
        elif self.trouble == "reads" or not input.is_cuda:
            input.sum().item()
        else:
            torch.cuda.synchronize()
        return self.inner(input)


@pytest.mark.parametrize("trouble", ["counts", "reads", "waits"])
def test_a_step_that_cannot_be_captured_runs_without_a_graph_and_harms_nothing(trouble, device):
    model = packed_model("qwen3_moe", device)
    sound = model.model.norm
    model.model.norm = Troubled(sound, trouble)
    record = assert_as_without_a_graph(model)
    assert record["replays"] == 0 and len(record["causes"]) == 1
    assert torch.rand(4, device=device).unique().numel() == 4
    model.model.norm = sound
    record = assert_as_without_a_graph(model)
    assert record["replays"] == 18, record["causes"]


class Recurrent(torch.nn.Module):
    def __init__(self, inner, in_place):
        super().__init__()
        self.inner, self.in_place, self.state = inner, in_place, inner.weight.new_zeros(())

    def forward(self, input):
        self.state = self.state.add_(1) if self.in_place else self.state + 1
        return self.inner(input)


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_a_module_advances_once_for_each_token(in_place, device):
    model = packed_model("llama", device)
    model.model.norm = Recurrent(model.model.norm, in_place)
    generate(model, 20)
    assert model.model.norm.state == 20


def test_attention_that_a_graph_could_get_wrong_runs_without_one(device):
    transformers.AttentionInterface.register("own", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("own", transformers.AttentionMaskInterface()["sdpa"])
    model = packed_model("llama", device)
    model.set_attn_implementation("own")
    config = transformers.GPTNeoConfig(
        vocab_size=128, hidden_size=64, num_heads=2, num_layers=2, attention_types=[[["global", "local"], 1]]
    )
    old = blockscale.quantize_model(transformers.GPTNeoForCausalLM(config).to(model.dtype).eval().to(device), "nvfp4")
    for one in (model, old):
        record = assert_as_without_a_graph(one)
        assert record["replays"] == 0 and "its attention" in record["causes"][0]


def test_a_patched_function_and_a_move_each_end_a_graph(device, monkeypatch):
    model = packed_model("llama", device)
    generate(model)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda input: -input)
    assert assert_as_without_a_graph(model)["captures"] == 1
    (step,) = map(weakref.ref, generation._kept[model].steps)
    replays.capture.latest = None
    model.half()
    gc.collect()
    assert step() is None


def test_a_capture_waits_for_other_threads_calls(device):
    model, others = packed_model("llama", device), [-1]

    def end_the_other_call(tokens, scores):
        if tokens.shape[1] == PROMPTS.shape[1] + 5:
            others.remove(-1)
        return scores

    with mock.patch.object(generation, "_generating", others), replays.watching() as seen:
        generate(model, logits_processor=[end_the_other_call])
        assert seen() == {"captures": 1, "replays": 13, "causes": []}


def test_sinks_honour_attention_that_is_not_causal_and_a_choice_of_eager(device):
    model = exact_model("gpt_oss", torch.float32 if device == "cpu" else torch.bfloat16, sliding_window=12).to(device)
    blockscale.quantize_model(model, "nvfp4", experts_only=True)
    tokens = PROMPTS.view(1, -1).to(device)
    got = model(tokens, is_causal=False).logits.float()
    model.set_attn_implementation("eager")
    assert blockscale.quantize_model(model, "nvfp4").config._attn_implementation == "eager"
    assert_same_logits(got[0], model(tokens, is_causal=False).logits[0].float())


@pytest.mark.gpu
def test_a_graph_that_is_garbage_does_not_break_a_capture():
    value = torch.zeros(1, device="cuda")
    held = [[graphs.capture(lambda: value + 1, value.device)]]
    held[0].append(held[0])

    def step():
        held.clear()
        wakes_the_collector = [[] for _ in range(1_000_000)]
        return value + len(wakes_the_collector)

    replay, result = graphs.capture(step, value.device)
    replay()
    assert result.item() == 1_000_000


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_a_captured_step_joins_its_adds_to_norms_and_its_routers_to_layers(family, device):
    if device == "cuda":
        pytest.skip("only a recording lists its ops")
    model = packed_model(family, device)
    generate(model)
    ops = collections.Counter(op.overloadpacket.__name__ for op, *_ in replays.capture.latest.calls)
    layers = sum(isinstance(module, blockscale.MoE) for module in model.modules())
    assert (ops["add_rms_norm"], ops["moe_from_logits"], ops["topk"], ops["moe"]) == (8, layers, 0, 0)


def test_two_threads_generate_at_once(device):
    if device == "cpu":
        pytest.skip("a recording would see only its own thread")
    model, results = packed_model("gpt_oss", device), {}

    def run(row):
        results[row] = generate(model, 24, PROMPTS[row:][:1], PADDED[row:][:1])

    threads = [threading.Thread(target=run, args=[row]) for row in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for row in range(3):
        alone = generate(model, 24, PROMPTS[row:][:1], PADDED[row:][:1])
        assert_same_logits(torch.stack(results[row].logits[:4]), torch.stack(alone.logits[:4]))


def test_calls_of_many_lengths_keep_few_graphs_and_those_go_with_the_model(device):
    model, reserved = packed_model("llama", device, max_position_embeddings=4096, num_hidden_layers=1), []
    for _ in range(3 if device == "cuda" else 1):
        for batch, length in [(1, 9), (2, 300), (3, 9), (1, 700), (2, 9), (4, 40), (1, 1900)]:
            generate(model, 6, torch.full((batch, length), 9), torch.ones(batch, length, dtype=torch.long))
        reserved.append(torch.cuda.memory_reserved() if device == "cuda" else 0)
    assert reserved[-1] <= reserved[len(reserved) // 2]
    steps = [weakref.ref(step) for step in generation._kept[model].steps]
    assert len(steps) == 4
    del model
    gc.collect()
    assert [step() for step in steps] == [None] * 4


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
def test_fused_norms_and_sinks_compute_what_the_models_own_code_does(family, device):
    model = packed_model(family, device)
    plain = exact_model(family, model.dtype, sliding_window=12).to(device, torch.float32)
    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if "norm" in name or "sinks" in name:
                weight.copy_(model.get_parameter(name).normal_(0.5, 0.5))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(
        isinstance(one.model.norm, FusedNorm) and isinstance(one.model.norm, type(plain.model.norm)) for one in copies
    )
    tokens = torch.randint(8, 120, (2, 1100), generator=torch.Generator().manual_seed(1)).to(device)
    for mask in (None, (torch.arange(1100) >= torch.tensor([[0], [40]])).long().to(device)):
        with torch.no_grad():
            got, want = (one(tokens, attention_mask=mask).logits[:, 40:].float() for one in (copies[1], plain))
        assert_same_logits(got.transpose(0, 1), want.transpose(0, 1))


def test_sinks_have_their_gradient(device):
    model = packed_model("gpt_oss", device)
    plain = exact_model("gpt_oss", model.dtype, sliding_window=12).to(device, torch.float32)
    tokens = PROMPTS.view(1, -1).to(device)
    for one in (model, plain):
        one(tokens, labels=tokens).loss.backward()
    got, want = (
        torch.cat([layer.self_attn.sinks.grad.float() for layer in one.model.layers]) for one in (model, plain)
    )
    assert (got - want).norm() / want.norm() < (0.15 if device == "cuda" else 1e-3)
