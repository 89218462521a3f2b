"""What Hopper's FP8 tensor cores add to the recipe's own error, on inputs that are hard for them."""

import pytest
import torch
from blockscale import nn
from recipe_model import relative_error, results

ROWS, INPUTS, OUTPUTS = 1024, 2048, 512


def gaussians(rows=ROWS, inputs=INPUTS):
    return torch.randn(rows, inputs), torch.randn(OUTPUTS, inputs) / inputs**0.5, torch.randn(rows, OUTPUTS)


def outlier_features():
    x, weight, grad = gaussians()
    x[:, [5, 900]] *= 1e4
    return x, weight, grad


def outliers_that_small_weights_cancel():
    x, weight, grad = outlier_features()
    weight[:, [5, 900]] /= 1e4
    return x, weight, grad


def outlier_tokens_with_tiny_gradients():
    x, weight, grad = gaussians()
    x[0] *= 1e4
    grad[0] /= 1e4
    return x, weight, grad


def heavy_tails():
    return [values * (2 * torch.randn_like(values)).exp() for values in gaussians()]


def tiny_gradients():
    x, weight, grad = gaussians()
    return x, weight, grad * torch.logspace(-30, -20, ROWS)[torch.randperm(ROWS), None]


def long_sums():
    return gaussians(16384, 16384)


def like_signs():
    return [values.abs() for values in gaussians()]


def long_sums_of_like_signs():
    return [values.abs() for values in long_sums()]


def errors(make, fp8_format="E4M3", fold=True):
    """For each product: how far the layer is from the recipe, and the recipe from the unquantized product."""
    x, weight, grad = (values.cuda() for values in make())
    layer = nn.Linear(x.shape[1], OUTPUTS, bias=False, device="cuda", fp8_format=fp8_format, fold=fold)
    layer.weight.data = weight
    output = layer(x.requires_grad_())
    got = output, *torch.autograd.grad(output, (x, layer.weight), grad)
    recipe, (x, weight, grad) = results(layer, x, grad), (values.detach().double() for values in (x, weight, grad))
    true = {"output": x @ weight.T, "input": grad @ weight, "weight": grad.T @ x}
    return {
        name: (relative_error(ours, recipe[name]), relative_error(recipe[name], true[name]))
        for name, ours in zip(true, got, strict=True)
    }


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_format", ["E4M3", "HYBRID"])
@pytest.mark.parametrize(
    "make",
    [
        gaussians,
        outlier_features,
        outliers_that_small_weights_cancel,
        outlier_tokens_with_tiny_gradients,
        heavy_tails,
        tiny_gradients,
        long_sums,
    ],
)
def test_folding_adds_far_less_than_the_recipe(make, fp8_format):
    for name, (added, recipes) in errors(make, fp8_format).items():
        assert added < recipes / 5, name


@pytest.mark.gpu
@pytest.mark.parametrize("make", [like_signs, long_sums_of_like_signs])
def test_like_signs_lose_less_than_bf16s_rounding(make):
    """The recipe's own errors cancel in such sums, and truncation does not."""
    for name, (added, recipes) in errors(make).items():
        assert added < min(2**-10, recipes / 2), name


@pytest.mark.gpu
def test_a_layer_that_does_not_fold_is_exact():
    for name, (added, _) in errors(outliers_that_small_weights_cancel, fold=False).items():
        assert added < 1e-5, name
