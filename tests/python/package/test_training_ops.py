"""blockscale.nn.functional against the NumPy oracle, bit for bit."""

import blockscale
import numpy as np
import oracle
import pytest
import torch
from blockscale.nn import functional
from blockscale.nn.functional import Unquantized
from recipe_model import along_rows, down_columns


def awkward_input(rows, cols, device):
    x = torch.randn(rows, cols) * torch.exp2(torch.randint(-6, 6, (rows, 1)))
    x[:33], x[40, 32:64], x[70, 5], x[-1, 70] = 0, 0, torch.inf, torch.nan
    return x.to(device, torch.bfloat16)


def assert_oracles_bytes(codes, scales, y):
    with np.errstate(invalid="ignore"):
        want_codes, want_scales = oracle.quantize_mx(y, oracle.E4M3, "rceil")
    np.testing.assert_array_equal(scales, want_scales)
    is_nan = want_codes & 0x7F == 0x7F  # Of either sign.
    np.testing.assert_array_equal(codes, np.where(is_nan, 0x7F, want_codes)[:, : codes.shape[1]])


@pytest.mark.parametrize("f32", [False, True])
@pytest.mark.parametrize("normalization", ["RMSNorm", None])
def test_codes_and_scales_are_the_oracles(device, normalization, f32):
    x = awkward_input(107, 352, device)
    gamma = torch.randn(352, dtype=torch.bfloat16, device=device) if normalization else None
    options = dict(normalization=normalization, f32_intermediate=f32)
    got = functional.norm_quantize(x, gamma, columnwise=True, **options)
    y = x.float() * got.rsigma[:, None] * gamma.float() if normalization else x.float()
    y = (y if f32 else y.bfloat16().float()).cpu().numpy()
    assert_oracles_bytes(got.rowwise.codes.cpu().numpy(), got.rowwise.scales.cpu().numpy(), y)
    columns = got.columnwise
    assert_oracles_bytes(columns.codes.T.cpu().numpy(), columns.scales.T.cpu().numpy(), np.pad(y.T, ((0, 0), (0, 21))))

    assert torch.equal(functional.norm_quantize(x, gamma, **options).rowwise.codes, got.rowwise.codes)
    tiled = functional.norm_quantize(x, gamma, columnwise=True, tiled=True, **options)
    for linear, tiles in ((got.rowwise.scales, tiled.rowwise.scales), (columns.scales.T, tiled.columnwise.scales)):
        np.testing.assert_array_equal(tiles.cpu().numpy(), oracle.tile_scales(linear.cpu().numpy()).ravel())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp4_after_a_residual_is_what_quantize_gives(device, format):
    x, residual = torch.randn(2, 3, 7, 96, dtype=torch.bfloat16, device=device)
    gamma, scale = torch.randn(96).to(x), torch.tensor(0.004, device=device) if format == "nvfp4" else None
    got = functional.norm_quantize(x, gamma, residual=residual, format=format, global_scale=scale)
    assert torch.equal(got.sum, x + residual)
    y = (got.sum.float() * got.rsigma[..., None] * gamma.float()).bfloat16()
    want = blockscale.quantize(y, format, global_scale=scale)
    assert torch.equal(got.rowwise.codes, want.codes)
    assert torch.equal(got.rowwise.scales, want.scales)


@pytest.mark.parametrize("formats", [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4")])
def test_matmul_of_quantized_tensors(device, formats):
    a = blockscale.quantize(torch.randn(2, 9, 96, device=device), formats[0], tiled=True)
    b = blockscale.quantize(torch.randn(21, 96, device=device), formats[1])
    bias, c = torch.randn(21, device=device), torch.randn(21, 9, 2, device=device).permute(2, 1, 0)
    got = functional.matmul(a, b, bias, alpha=0.5, c=c, beta=-2.0, dtype=torch.float32)
    left, right = (blockscale.dequantize(side, torch.float32).double() for side in (a, b))
    torch.testing.assert_close(got.double(), 0.5 * left @ right.T - 2 * c + bias, rtol=1e-5, atol=1e-4)


def test_matmul_sums_over_the_rows_of_columnwise_operands(device):
    x, y = torch.randn(45, 64, device=device), torch.randn(45, 32, device=device)
    a, b = (functional.norm_quantize(side, normalization=None, columnwise=True) for side in (x, y))
    torch.testing.assert_close(blockscale.dequantize(a.rowwise, torch.float32).double(), along_rows(x), rtol=0, atol=0)
    got = functional.matmul(a.columnwise, b.columnwise, dtype=torch.float32)
    torch.testing.assert_close(got.double(), down_columns(x).T @ down_columns(y), rtol=1e-5, atol=1e-4)


def test_matmul_of_groups_and_unquantized_operands(device):
    x, grad, stack, bias = (torch.randn(shape, device=device) for shape in ((128, 64), (128, 32), (3, 32, 64), (3, 32)))
    sizes, rows = torch.tensor([32, 0, 64], device=device), [slice(32), slice(0), slice(32, 96)]
    options = {"group_sizes": sizes, "dtype": torch.float32}
    got = functional.matmul(Unquantized("mxfp8", x), Unquantized("mxfp8", stack), bias, **options)
    want = [along_rows(x)[own] @ along_rows(stack[group]).T + bias[group] for group, own in enumerate(rows)]
    torch.testing.assert_close(got.double(), torch.cat([*want, 0 * want[0]]), rtol=1e-5, atol=1e-4)
    got = functional.matmul(Unquantized("mxfp8", grad, True), Unquantized("mxfp8", x, True), **options)
    want = torch.stack([down_columns(grad)[own].T @ down_columns(x)[own] for own in rows])
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-4)


def test_opcheck(device):
    ops, (x, grad) = torch.ops.blockscale, torch.randn(2, 3, 15, 64, device=device)
    gamma = x[0, 0].clone()
    for tiled in (False, True):
        arguments = (x, grad, gamma, gamma, None, 1, 1e-5, False, False, 3, tiled, 2, False, True, True)
        torch.library.opcheck(ops.norm.default, arguments)
    _, rsigma, mean, *operands = ops.norm(*arguments)
    torch.library.opcheck(ops.norm_backward.default, (grad, x, gamma, rsigma, mean, True))
    by_rows, by_columns = (*operands[:2], None, 3 + 8), (*operands[2:], None, 3 + 8 + 32)
    sizes, values = torch.tensor([32, 0, 13], device=device), [(x, None, None, 3 + flag) for flag in (0, 32)]
    for operand, groups in ((by_rows, None), (by_columns, None), (values[0], sizes), (values[1], sizes)):
        arguments = (*operand, *operand, None, None, groups, 1.0, 0.0, True, torch.bfloat16)
        torch.library.opcheck(ops.matmul.default, arguments)


X, GAMMA = torch.ones(4, 64), torch.ones(64)
ROWS, COLUMNS, *_ = functional.norm_quantize(X, GAMMA, columnwise=True)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: functional.norm_quantize(X), "weight is missing"),
        (lambda: functional.norm_quantize(X, GAMMA[:32]), r"weight is float32 \[32\]"),
        (lambda: functional.norm_quantize(X, GAMMA.half()), "weight is float16"),
        (lambda: functional.norm_quantize(X.int(), GAMMA), "input is int32"),
        (lambda: functional.norm_quantize(X[:, :48], GAMMA[:48]), "input .* multiple of 32"),
        (lambda: functional.norm_quantize(X, GAMMA, residual=X[:2]), r"residual is float32 \[2, 64\]"),
        (lambda: functional.norm_quantize(X, GAMMA, format="mxfp4", columnwise=True), "columnwise .* only MXFP8"),
        (lambda: functional.norm_backward(X, X, GAMMA, torch.ones(3)), r"rsigma is float32 \[3\]"),
        (lambda: functional.matmul(X, ROWS), "a is a Tensor"),
        (lambda: functional.matmul(ROWS, COLUMNS), "a has k = 64"),
        (lambda: functional.matmul(COLUMNS, COLUMNS._replace(scales=ROWS.scales)), "b.scales is uint8"),
        (lambda: functional.matmul(ROWS, ROWS, GAMMA), r"bias is float32 \[64\]"),
        (lambda: functional.matmul(ROWS, Unquantized("mxfp8", X.int())), "b.values is int32"),
        (lambda: functional.matmul(ROWS, Unquantized("mxfp8", [1.0])), "b.values is a list"),
        (lambda: functional.matmul(ROWS, Unquantized("nvfp4", X)), "only MXFP8 can be given unquantized"),
        (lambda: functional.matmul(ROWS, ROWS, group_sizes=torch.tensor([2, 2])), "must be a stack of 2"),
        (lambda: functional.matmul(COLUMNS, COLUMNS, group_sizes=torch.ones(2)), "must be int32 or int64"),
    ],
)
def test_bad_arguments_are_named(action, words):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        action()
