"""The layers on packed weights: what they compute, and how they move, save and load."""

import copy
import dataclasses
import io
import math

import blockscale
import layers
import pytest
import torch
from blockscale import GroupedLinear, MoE, QuantLinear
from command import relative_error, same_bytes
from layers import FORMATS, GPT_OSS, HIDDEN, WIDTH, assert_close, odd_views, seeded_batch, seeded_experts, seeded_weight


@pytest.mark.parametrize("format", FORMATS)
def test_linear_matches_float64(target, format):
    device, dtype = target
    weight, bias = seeded_weight(37, 96, format), torch.randn(37)
    layer = QuantLinear.from_weights(weight, bias, device=device, dtype=dtype)
    for shape in [(96,), (2, 3, 96), (300, 96)]:
        input = torch.randn(shape).to(device, dtype)
        assert_close(layer(input), layers.linear(input, weight, bias))
    assert layer(input[:0]).shape == (0, 37)


def test_grouped_linear_matches_float64(target):
    device, dtype = target
    weights, sizes = [seeded_weight(40, 64) for _ in range(4)], [3, 0, 70, 1]
    layer = GroupedLinear.from_weights(weights, device=device, dtype=dtype)
    input = torch.randn(80, 64).to(device, dtype)
    assert_close(layer(input, torch.tensor(sizes, device=device)), layers.grouped_linear(input, sizes, weights))


@pytest.mark.parametrize("format", FORMATS)
def test_moe_matches_float64(target, format):
    device, dtype = target
    experts, shared = seeded_experts(format), layers.seeded_expert(format, 2 * WIDTH)
    layer = MoE.from_weights(experts, shared, swiglu=GPT_OSS, device=device, dtype=dtype)
    for tokens in (1, 70):
        batch = seeded_batch(tokens, device, dtype)
        assert_close(layer(*batch), layers.moe(*batch, experts, shared, GPT_OSS))
    assert torch.equal(layer(*(tensor.unflatten(0, (7, 10)) for tensor in batch)).flatten(0, 1), layer(*batch))
    assert layer(*seeded_batch(0, device, dtype)).shape == (0, HIDDEN)


def test_batch_invariance_reaches_a_module_like_one_that_has_run(device, monkeypatch):
    experts, batch = seeded_experts(), seeded_batch(300, device)
    monkeypatch.delenv("BLOCKSCALE_BATCH_INVARIANT", raising=False)
    earlier = MoE.from_weights(experts, device=device)
    earlier(*batch)
    monkeypatch.setenv("BLOCKSCALE_BATCH_INVARIANT", "1")
    layer = MoE.from_weights(experts, device=device)
    assert layer._key != earlier._key  # Or they would share plans.
    for tokens in (1, 4, 70):
        assert torch.equal(layer(*(tensor[:tokens] for tensor in batch)), layer(*batch)[:tokens])


def test_any_view_gives_the_same_bits(device):
    moe = MoE.from_weights(seeded_experts(), device=device)
    linear = QuantLinear.from_weights(seeded_weight(48, HIDDEN), device=device)
    input, ids, factors = seeded_batch(6, device)
    for views in zip(odd_views(input), odd_views(ids.int()), odd_views(factors), strict=True):
        assert torch.equal(moe(*views), moe(input, ids, factors))
        assert torch.equal(linear(views[0]), linear(input))
    for view in (input[:1].expand(6, -1), input.view(2, 3, -1).transpose(0, 1), input.view(2, 3, -1)[:, :2]):
        assert torch.equal(linear(view), linear(view.contiguous()))
    assert torch.equal(moe(input, ids, factors.bfloat16()), moe(input, ids, factors.bfloat16().float()))


def test_8_bit_activations_are_asked_for():
    weight, input = seeded_weight(64, HIDDEN), torch.randn(4, HIDDEN).bfloat16()
    exact, rounded = (QuantLinear.from_weights(weight, activations=kind)(input) for kind in (None, "int8"))
    assert not torch.equal(exact, rounded)
    assert_close(rounded, layers.linear(input, weight))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activations", "rounding"), [("fp8", math.hypot(0.027, 0.022)), ("int8", math.hypot(0.0065, 0.0084))]
)
def test_8_bit_tensor_cores_lose_only_their_rounding(activations, rounding):
    """`rounding` joins a Gaussian input's and weight's. A layer has three products, and its gate amplifies one."""
    if activations == "fp8" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper rounds NVFP4 weights to FP8")
    weight, experts = seeded_weight(256, HIDDEN), seeded_experts(width=128, bias=False)
    linear = QuantLinear.from_weights(weight, activations=activations, device="cuda")
    moe = MoE.from_weights(experts, activations=activations, device="cuda")
    batch = seeded_batch(300, "cuda")
    for kernel, got, want, expected in (
        (linear.kernel(300), linear(batch[0]), layers.linear(batch[0], weight), rounding),
        (moe.kernel(300, layers.TOP_K), moe(*batch), layers.moe(*batch, experts), 2 * rounding),
    ):
        assert f"_nvfp4_{activations}_" in kernel
        assert relative_error(got.cpu(), want) == pytest.approx(expected, rel=0.25)


def test_block_scaled_activations_wait_for_a_gpu(device):
    weights, input = [seeded_weight(64, HIDDEN, "mxfp4")], torch.randn(4, HIDDEN).bfloat16()
    assert MoE(2, HIDDEN, WIDTH, format="nvfp4", activations="nvfp4", device="meta").device.type == "meta"
    layer = GroupedLinear.from_weights(weights, activations="mxfp4").to(device)
    rounded = blockscale.dequantize(blockscale.quantize(input, "mxfp4", recipe="rceil"))
    want = layers.linear(input if layer.device.type == "cpu" else rounded, weights[0])
    assert_close(layer(input.to(device), torch.tensor([4], device=device)), want)


def test_autocast_casts_the_input(device):
    layer, input = (
        QuantLinear.from_linear(torch.nn.Linear(64, 8).to(device, torch.bfloat16), "mxfp4"),
        torch.randn(3, 64),
    )
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(input.to(device)), layer(input.to(device, torch.bfloat16)))


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    assert [key for key in want if not same_bytes(got[key], want[key])] == []


@pytest.mark.parametrize("recipe", ["modelopt", "compressed_tensors"])
def test_the_state_dict_holds_the_sources_own_bytes(device, recipe):
    weight, bias = seeded_weight(37, 80, recipe=recipe), torch.randn(37).bfloat16()
    state = torch.nn.Sequential(QuantLinear.from_weights(weight, bias, device=device)).state_dict()
    want = {"0.weight_scale": weight.scales.view(torch.float8_e4m3fn), "0.bias": bias}
    if recipe == "modelopt":
        want |= {"0.weight": weight.codes, "0.weight_scale_2": weight.global_scale}
    else:
        want |= {"0.weight_packed": weight.codes, "0.weight_global_scale": weight.global_scale[None]}
    assert_same_state(state, want)


@pytest.mark.parametrize(
    ("format", "dialect", "options"),
    [
        ("nvfp4", "compressed-tensors", {"recipe": "compressed_tensors"}),
        ("mxfp8", "modelopt", {}),
        ("mxfp4", "gpt-oss", {}),
        ("nvfp4", "modelopt-gpt-oss", {"global_scale": torch.tensor(3e-4)}),
    ],
)
def test_a_new_module_loads_any_dialect(device, format, dialect, options):
    layer = MoE.from_weights(seeded_experts(format, **options), dialect=dialect, device=device)
    state = layer.state_dict() | {"0.up_proj.input_scale": torch.ones(())}
    with torch.device("meta"):
        loaded = MoE(layers.EXPERTS, HIDDEN, WIDTH, bias=True, format=format)
    loaded.to_empty(device=device).load_state_dict(state)
    batch = seeded_batch(9, device)
    assert loaded.dialect == dialect
    assert torch.equal(loaded(*batch), layer(*batch))
    assert_same_state(loaded.state_dict(), state)


def test_to_repacks_and_loses_nothing(device):
    experts, shared = seeded_experts("mxfp4"), layers.seeded_expert("mxfp4", 2 * WIDTH)
    layer = MoE.from_weights(experts, shared, dtype=torch.float32)
    before = layer.state_dict()
    torch.nn.Sequential(layer).to(device, torch.float16)
    assert (layer.device.type, layer.dtype) == (device, torch.float16)
    batch = seeded_batch(5, device, torch.float16)
    assert_close(layer(*batch), layers.moe(*batch, experts, shared))
    with pytest.raises(ValueError, match=r"dtype is torch\.float64"):
        layer.double()
    assert_same_state(layer.cpu().state_dict(), before)


def test_copies_and_pickles_hold_no_packed_bytes(device):
    layer = MoE.from_weights(seeded_experts(), device=device)
    file = io.BytesIO()
    torch.save(layer, file)
    assert bytes(layer.packed[256:512].tolist()) not in file.getvalue()
    batch = seeded_batch(4, device)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert twin.packed.data_ptr() != layer.packed.data_ptr()
        assert torch.equal(twin(*batch), layer(*batch))


def test_weights_are_replaced_in_place_or_not_at_all(device):
    layer, new = MoE.from_weights(seeded_experts(), device=device), seeded_experts()
    address, batch = layer.packed.data_ptr(), seeded_batch(4, device)
    layer.load_state_dict(MoE.from_weights(new).state_dict())
    with pytest.raises(ValueError, match=r"4\.down_proj\.weight is nvfp4 \[96, 128\]"):
        layer.set_weights([*seeded_experts(count=4), new[4]._replace(down=new[4].up)])
    assert layer.packed.data_ptr() == address
    assert_close(layer(*batch), layers.moe(*batch, new))


def test_a_bad_state_dict_is_refused():
    layer = QuantLinear.from_weights(seeded_weight(8, 64), torch.ones(8))
    state = layer.state_dict()
    for change, words in [
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight_scale": state["weight_scale"][:4]}, r"weight\.scales is float8_e4m3fn \[4, 4\]"),
        ({"weight_scale": state["weight_scale"].bfloat16()}, r"weight\.scales is bfloat16"),
        ({"weight_scale_2": torch.zeros(())}, "global scale of 0"),
        ({"bias": torch.ones(7)}, r"bias is float32 \[7\]"),
        ({"pre_quant_scale": torch.ones(64)}, "Unexpected.*pre_quant_scale"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict({key: value for key, value in (state | change).items() if value is not None})


WEIGHT = seeded_weight(8, HIDDEN)
LAYER = MoE.from_weights(seeded_experts())
INPUT, IDS, FACTORS = seeded_batch(2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: LAYER(INPUT.half(), IDS, FACTORS), r"input is float16 \[2, 128\] on cpu.* packed for bfloat16"),
        (lambda: LAYER(INPUT[:, :64], IDS, FACTORS), r"input is bfloat16 \[2, 64\].*\[\.\.\., 128\]"),
        (lambda: LAYER(INPUT, IDS[:1], FACTORS[:1]), r"topk_ids is int64 \[1, 3\]"),
        (lambda: LAYER(INPUT, IDS.float(), FACTORS), "topk_ids is float32"),
        (lambda: LAYER(INPUT, IDS, FACTORS[:, :2]), r"topk_weights is float32 \[2, 2\]"),
        (lambda: LAYER(INPUT, IDS, IDS), "topk_weights is int64"),
        (lambda: LAYER(INPUT, IDS[:, :0], FACTORS[:, :0]), "top_k is 0"),
        (lambda: LAYER.set_weights(seeded_experts(count=2)), "experts has 2 entries"),
        (lambda: LAYER.set_weights(seeded_experts(recipe="compressed_tensors")), "every global scale must multiply"),
        (lambda: GroupedLinear.from_weights([WEIGHT] * 2)(INPUT, torch.ones(3).int()), r"group_sizes is int32 \[3\]"),
        (lambda: QuantLinear(HIDDEN, 8, format="nvfp4")(INPUT), "no weights yet"),
        (lambda: QuantLinear(40, 8, format="mxfp4"), "k is 40, but must be a multiple"),
        (lambda: QuantLinear(64, 8, format="mxfp4", activations="fp2"), "activations is 'fp2'"),
        (lambda: QuantLinear(64, 8, format="mxfp4", dialect="gpt-oss"), "dialect is 'gpt-oss'"),
        (lambda: QuantLinear(HIDDEN, 8, False, format="nvfp4").set_weights(WEIGHT, torch.ones(8)), "has a bias"),
        (lambda: QuantLinear.from_weights(INPUT), "weight is a Tensor, but must be Quantized"),
        (lambda: QuantLinear.from_weights(dataclasses.replace(WEIGHT, scales=WEIGHT.scales[1:])), r"weight\.scales"),
        (lambda: MoE(10**9, 64, 64, format="nvfp4"), "experts is 1000000000"),
        (lambda: MoE(2, 64, 64, format="nvfp4", swiglu=blockscale.Swiglu(limit=0)), "swiglu is"),
        (lambda: MoE(2, 64, 64, format="nvfp4", swiglu="silu"), "swiglu is 'silu'"),
        (lambda: MoE(2, 64, 64, format="nvfp4", part_names=("a", "a", "b")), "part_names is"),
        (lambda: MoE(2, 64, 64.0, format="nvfp4"), "intermediate is 64.0"),
        (lambda: MoE.from_weights([(WEIGHT, WEIGHT)]), r"experts\[0\] is a tuple"),
        (lambda: MoE.from_weights(seeded_experts()[0]), "experts is one Expert"),
        (lambda: QuantLinear(64.0, 8, format="nvfp4"), "in_features is 64.0"),
        (lambda: QuantLinear(64, 8 + 2**64, format="nvfp4"), "out_features is 1844"),
        (lambda: GroupedLinear("2", 64, 8, format="nvfp4"), "groups is '2'"),
        (lambda: GroupedLinear.from_weights(blockscale.quantize(torch.ones(2, 8, 64), "mxfp4")), "weights is one Quan"),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("codes", lambda codes: codes[None], r"experts\[3\]\.up is \[1, 96, 128\], but must be a matrix"),
        ("codes", lambda codes: codes[1:], r"3\.up_proj\.weight is nvfp4 \[95, 128\], but must be nvfp4 \[96, 128\]"),
        ("codes", lambda codes: codes.view(torch.int8), r"3\.up_proj\.weight\.codes is int8 \[96, 64\]"),
        ("scales", lambda scales: scales.view(torch.int8), r"3\.up_proj\.weight\.scales is int8 \[96, 8\]"),
        ("global_scale", lambda scale: scale.repeat(2), r"weight\.global_scale is float32 \[2\], but must be 1 "),
        ("up_bias", lambda bias: bias[1:], r"3\.up_proj\.weight's bias is bfloat16 \[95\], but must be 96 "),
    ],
)
def test_one_bad_matrix_among_the_experts_is_named(field, change, words):
    experts = seeded_experts()
    old = experts[3]
    if field == "up_bias":
        experts[3] = old._replace(up_bias=change(old.up_bias))
    else:
        experts[3] = old._replace(up=dataclasses.replace(old.up, **{field: change(getattr(old.up, field))}))
    with pytest.raises(ValueError, match=words):
        MoE.from_weights(experts)


def test_plain_tuples_serve_as_experts_and_swiglu():
    parts = [tuple(expert[:3]) for expert in seeded_experts()]
    plain = MoE.from_weights(parts, parts[0], swiglu=tuple(GPT_OSS))
    experts = [blockscale.Expert(*each) for each in parts]
    named = MoE.from_weights(experts, experts[0], swiglu=GPT_OSS)
    assert torch.equal(plain(INPUT, IDS, FACTORS), named(INPUT, IDS, FACTORS))


@pytest.mark.gpu
def test_a_tensor_on_another_device_is_named():
    with pytest.raises(ValueError, match=r"input is .* on cuda:0, but must be on cpu"):
        LAYER(INPUT.cuda(), IDS, FACTORS)
    with pytest.raises(ValueError, match=r"topk_ids is .* on cpu, but must be on cuda:0"):
        copy.deepcopy(LAYER).cuda()(INPUT.cuda(), IDS, FACTORS.cuda())
