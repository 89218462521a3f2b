"""blockscale.nn against a float64 model of the recipe, and inside PyTorch's training machinery."""

import copy
import random

import pytest
import torch
from blockscale import nn
from recipe_model import normalize, relative_error, results
from torch.utils.checkpoint import checkpoint

# The rounding of a result, and a few codes that the last bit of rsigma moves. Quantizing itself costs 4e-2, and
# choosing the other intermediate 1e-2.
TOLERANCE = {torch.bfloat16: 3e-3, torch.float16: 1e-3, torch.float32: 1e-3}


def seeded(layer):
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name != "weight":
                parameter += 0.3 * torch.randn_like(parameter)
    return layer


def step(layer, x, grad, call=None):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    output = (call or layer)(x)
    output.backward(grad)
    return {"output": output.detach(), "input": x.grad} | {name: value.grad for name, value in layer.named_parameters()}


def data(layer, *rows, dtype=torch.bfloat16):
    where = dict(device=layer.weight.device, dtype=dtype)
    return torch.randn(*rows, layer.in_features, **where) + 0.2, torch.randn(*rows, layer.out_features, **where)


def check_recipe(layer, *rows, dtype=torch.bfloat16):
    x, grad = data(layer, *rows, dtype=dtype)
    got, want = step(layer, x, grad), results(layer, x, grad)
    assert got.keys() == want.keys()
    for name in want:
        assert relative_error(got[name], want[name]) <= TOLERANCE[dtype], name
    with torch.no_grad():
        assert torch.equal(layer.eval()(x), got["output"])


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert torch.equal(got[name], want[name]), name


@pytest.mark.parametrize("kind", [nn.Linear, nn.LayerNormLinear])
@pytest.mark.parametrize("first_microbatch", [None, True])
def test_tiled_scales_give_the_same_bits(device, monkeypatch, kind, first_microbatch):
    """Only a Blackwell chooses them by itself."""
    layer = seeded(kind(160, 96, params_dtype=torch.bfloat16, device=device, fold=False))
    x, grad = data(layer, 3, 50)
    got = []
    for tiled in (False, True):
        monkeypatch.setattr(nn._recipe, "tiles_scales", lambda like, tiled=tiled: tiled)
        got.append(step(layer, x, grad, lambda x: layer(x, is_first_microbatch=first_microbatch)))
    assert_same(*got)


@pytest.mark.gpu
@pytest.mark.parametrize("f32", [False, True])
@pytest.mark.parametrize(("rows", "hidden"), [(2048, 7168), (4096, 7168), (2048, 6144)])
def test_large_models_shapes(rows, hidden, f32):
    options = dict(normalization="RMSNorm", params_dtype=torch.bfloat16, device="cuda", f32_intermediate=f32)
    check_recipe(seeded(nn.LayerNormLinear(hidden, 128, **options)), rows)


@pytest.mark.parametrize("seed", range(16))
def test_seeded_shapes_and_options(device, seed):
    draw = random.Random(seed)
    hidden = {0: 32768, 1: 16416, 2: 7168}.get(seed, 32 * draw.randint(4, 100))
    dtype = torch.bfloat16 if seed < 10 else draw.choice([torch.float16, torch.float32])
    shared = dict(bias=seed % 3 > 0, params_dtype=dtype, device=device, fp8_format=draw.choice(["E4M3", "HYBRID"]))
    layer = nn.LayerNormLinear(
        hidden,
        32 * draw.randint(2, 5),
        normalization="LayerNorm" if seed % 3 == 1 else "RMSNorm",
        zero_centered_gamma=draw.random() < 0.5,
        f32_intermediate=seed % 2 == 1,
        **shared,
    )
    if seed % 5 == 4:
        layer = nn.Linear(hidden, layer.out_features, **shared)
    check_recipe(seeded(layer), draw.randint(1, 3), draw.randint(17, 50), dtype=dtype)


def test_the_intermediate_is_honoured(device):
    layer = seeded(nn.LayerNormLinear(512, 64, normalization="RMSNorm", device=device, params_dtype=torch.bfloat16))
    x, grad = data(layer, 64)
    rounded = layer(x)
    layer.f32_intermediate = True
    assert relative_error(rounded, results(layer, x, grad)["output"]) > TOLERANCE[torch.bfloat16]


def test_autocast_keeps_float32_parameters(device):
    layer = seeded(nn.LayerNormLinear(256, 64, device=device))
    x, grad = data(layer, 50)
    with torch.autocast(device, torch.bfloat16):
        got = step(layer, x.float(), grad)
    assert (got["output"].dtype, got["weight"].dtype) == (torch.bfloat16, torch.float32)
    for name, want in results(layer, x, grad).items():
        assert relative_error(got[name], want) <= TOLERANCE[torch.bfloat16], name


def stack(device):
    twice = [nn.LayerNormLinear(64, 96, normalization="RMSNorm"), nn.Linear(96, 64)]
    layers = [*twice, *twice, nn.LayerNormLinear(64, 32)]
    model = seeded(torch.nn.Sequential(*layers)).to(device, torch.bfloat16)
    return model, data(layers[0], 45)[0], data(layers[-1], 45)[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model, x, grad = stack(device)
    assert_same(step(model, x, grad, lambda x: checkpoint(model, x, use_reentrant=reentrant)), step(model, x, grad))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiles_whole(device, backend):
    model, x, grad = stack(device)
    if backend == "inductor":  # It adds a reused gamma's two gradients before it rounds them, and eager mode after.
        model[2] = copy.deepcopy(model[0])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows in (45, 20):
        got, want = step(model, x[:rows], grad[:rows], compiled), step(model, x[:rows], grad[:rows])
        for name in want:  # A bias's gradient is the compiler's own sum, whose terms may cancel in an element.
            assert relative_error(got[name], want[name]) <= (1e-2 if name.endswith(".bias") else 0), name


def test_saves_a_byte_for_each_activation_and_no_copy_of_the_weight(device):
    layer = nn.Linear(256, 128, device=device, params_dtype=torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(data(layer, 64)[0].requires_grad_())
    assert sum(tensor.nbytes for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr()) == 64 * 256 * 33 // 32


def test_frozen_parameters_and_no_rows(device):
    layer = seeded(nn.LayerNormLinear(64, 32, device=device))
    x, grad = data(layer, 9, dtype=torch.float32)
    whole = step(layer, x, grad)
    empty = step(layer, x[:0], grad[:0])
    assert empty["output"].shape == (0, 32)
    assert not any(empty[name].any() for name, _ in layer.named_parameters())
    layer.requires_grad_(False)
    frozen = step(layer, x, grad)
    assert frozen["weight"] is None
    assert torch.equal(frozen["input"], whole["input"])


def test_transformer_engines_names_and_returns():
    layer = seeded(nn.LayerNormLinear(64, 32, zero_centered_gamma=True, return_bias=True, return_layernorm_output=True))
    assert set(layer.state_dict()) == {"weight", "bias", "layer_norm_weight", "layer_norm_bias"}
    x, _ = data(layer, 5, dtype=torch.float32)
    output, bias, normalized = layer(x, is_first_microbatch=True)
    torch.testing.assert_close(normalized, normalize(layer, x, layer.layer_norm_weight, layer.layer_norm_bias))
    layer.return_bias = layer.return_layernorm_output = False
    torch.testing.assert_close(output + bias, layer(x))

    plain = nn.Linear(32, 32, bias=False, init_method=torch.nn.init.ones_)
    assert plain.weight.eq(1).all()
    plain.load_state_dict({"weight": torch.eye(32), "bias": torch.empty(0), "_extra_state": torch.empty(0)})
    assert torch.equal(plain.weight, torch.eye(32))


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("gelu", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        ("srelu", lambda x: x.relu() ** 2),
        ("swiglu", lambda x: torch.nn.functional.silu(x[:, :96]) * x[:, 96:]),
        ("qgeglu", lambda x: x[:, :96] * torch.sigmoid(1.702 * x[:, :96]) * x[:, 96:]),
    ],
)
def test_the_mlp_is_its_two_layers(device, activation, function):
    mlp = seeded(nn.LayerNormMLP(64, 96, activation=activation, normalization="RMSNorm", device=device))
    first, second = nn.LayerNormLinear(64, len(mlp.fc1_weight), normalization="RMSNorm"), nn.Linear(96, 64)
    first.layer_norm_weight, first.weight, first.bias = mlp.layer_norm_weight, mlp.fc1_weight, mlp.fc1_bias
    second.weight, second.bias = mlp.fc2_weight, mlp.fc2_bias
    x, grad = torch.randn(2, 45, 64, device=device)
    assert_same(step(mlp, x, grad), step(mlp, x, grad, lambda x: second(function(first(x)))))
    with nn.unquantized(mlp):
        hidden = function(normalize(mlp, x, mlp.layer_norm_weight, None) @ mlp.fc1_weight.T + mlp.fc1_bias)
        assert relative_error(mlp(x), hidden @ mlp.fc2_weight.T + mlp.fc2_bias) < 1e-3


def test_the_mlp_loads_transformer_engines_state():
    mlp = nn.LayerNormMLP(32, 64, bias=False, return_bias=True, output_layer_init_method=torch.nn.init.zeros_)
    assert mlp.fc1_weight.any()
    assert not mlp.fc2_weight.any()
    state = {"layer_norm_weight": torch.ones(32), "layer_norm_bias": torch.ones(32)}
    state |= {"fc1_weight": torch.ones(64, 32), "fc2_weight": torch.ones(32, 64)}
    mlp.load_state_dict(state | dict.fromkeys(("fc1_bias", "fc2_bias", "_extra_state"), torch.empty(0)))
    output, bias = mlp(torch.zeros(3, 32))
    assert bias is None
    assert output.eq(32 * 64).all()


def test_a_weight_is_quantized_once_for_a_steps_microbatches(device):
    layer = nn.Linear(64, 32, device=device)
    x, grad = data(layer, 40, dtype=torch.float32)

    def microbatch(is_first):
        return step(layer, x, grad, lambda x: layer(x, is_first_microbatch=is_first))

    before = step(layer, x, grad)
    assert_same(microbatch(True), before)
    layer.weight.data.neg_()  # As a fused optimizer does, this leaves the version alone.
    assert_same(microbatch(False), before)
    assert torch.equal(microbatch(True)["input"], -before["input"])
    with torch.no_grad():
        layer.weight.neg_()
    assert_same(microbatch(False), before)
    layer.weight.data.neg_()
    assert torch.equal(microbatch(None)["input"], -before["input"])


def test_swapping_keeps_parameters_and_hooks():
    linears = [torch.nn.Linear(64, 96), torch.nn.Linear(96, 64), torch.nn.Linear(64, 32), torch.nn.Linear(32, 10)]
    model, calls = torch.nn.Sequential(*linears), []
    original, parameters = copy.deepcopy(model), list(model.parameters())
    model[0].register_forward_hook(lambda *_: calls.append(0))
    assert nn.swap_linears(model, skip=["2"], fp8_format="HYBRID") == ["0", "1"]
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, torch.nn.Linear, torch.nn.Linear]
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(40, 64)
    assert 1e-3 < relative_error(model(x), original(x)) < 8e-2
    assert calls == [0]
    check_recipe(model[1], 40, dtype=torch.float32)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: nn.Linear(48, 32), ValueError, "in_features is 48"),
        (lambda: nn.LayerNormMLP(32, 48), ValueError, "ffn_hidden_size is 48"),
        (lambda: nn.LayerNormMLP(32, 32, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda: nn.Linear(32, 0), ValueError, "out_features is 0"),
        (lambda: nn.Linear(32, 32, params_dtype=torch.float64), TypeError, "params_dtype"),
        (lambda: nn.Linear(32, 32, fp8_format="E5M2"), ValueError, "fp8_format"),
        (lambda: nn.LayerNormLinear(32, 32, normalization="BatchNorm"), ValueError, "normalization"),
        (lambda: nn.LayerNormLinear(32, 32, eps=0), ValueError, "eps"),
        (lambda: nn.Linear(32, 32)(torch.ones(2, 64)), ValueError, "input is float32 .2, 64."),
        (lambda: nn.Linear(32, 32)(torch.ones(2, 32).double()), TypeError, "input is float64"),
        (lambda: nn.Linear(32, 32).double()(torch.ones(2, 32)), TypeError, "weight is float64"),
        (lambda: nn.LayerNormLinear(32, 32, eps=1e-50), ValueError, "eps is 1e-50"),
        (lambda: nn.Linear(32, 32)([1.0]), TypeError, "input is a list"),
        (lambda: nn.Linear(32, 32)(torch.ones(2, 32, device="meta")), ValueError, "input is on meta"),
    ],
)
def test_bad_arguments_are_named(action, error, words):
    with pytest.raises(error, match=words):
        action()
