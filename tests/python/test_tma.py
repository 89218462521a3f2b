"""What `tma` prints. The planner's own tests are in tests/arch."""

import pytest
from command import attempt, blockscale, refusal

USUAL = {"arch": "100", "operand": "a", "dtype": "e4m3", "shape": "4096,4096", "tile": "128,128,128"}


def flags(**changes):
    return ["tma", *(f"--{name.replace('_', '-')}={value}" for name, value in (USUAL | changes).items())]


def column(plan, key):
    return [cta[key] for cta in plan["ctas"]]


def test_a_is_shared_along_n():
    plan = blockscale(*flags(cluster="2,4"))
    assert column(plan, "rank") == list(range(8))
    assert column(plan, "multicast_mask") == [0x55, 0xAA] * 4
    assert column(plan, "expected_bytes") == [128 * 128] * 8
    assert [(one["extent"], one["box"]) for one in plan["map"]["dimensions"]] == [(4096, 128), (4096, 32)]
    assert (plan["map"]["swizzle_bytes"], plan["transfer"]) == (128, "multicast")
    # Each CTA loads a quarter of its own tile's 128 rows.
    assert column(plan, "copies") == [
        [{"smem_offset": 32 * 128 * n, "coordinates": [0, 128 * m + 32 * n]}] for n in range(4) for m in range(2)
    ]


def test_b_is_shared_along_m():
    plan = blockscale(*flags(operand="b", cluster="2,4", arch="sm_90a"))
    assert column(plan, "multicast_mask") == [0x03, 0x03, 0x0C, 0x0C, 0x30, 0x30, 0xC0, 0xC0]
    assert [copies[0]["coordinates"][1] for copies in column(plan, "copies")] == list(range(0, 512, 64))


def test_c_is_stored_at_each_tile():
    plan = blockscale(*flags(operand="c", dtype="bf16", tile="128,64,128", cluster="2,2"))
    assert plan["transfer"] == "store"
    assert [copies[0]["coordinates"] for copies in column(plan, "copies")] == [[0, 0], [0, 128], [64, 0], [64, 128]]


@pytest.mark.parametrize(
    ("operand", "dtype", "mask", "part"), [("a", "e4m3", 0x22, 1), ("b", "e4m3", 0xA0, 0), ("sfb", "ue8m0", 0xF0, 1)]
)
def test_pairs_of_ctas(operand, dtype, mask, part):
    plan = blockscale(*flags(operand=operand, dtype=dtype, tile="256,256,256", cluster="4,2", ctas_per_mma=2))
    cta = plan["ctas"][5]
    assert (cta["multicast_mask"], cta["slice"], cta["release_mask"], plan["release_count"]) == (mask, part, 0xF3, 3)


def test_the_tensor_and_the_map_take_their_flags():
    changes = {"shape": "100,4096,3", "stride_bytes": 8448, "batch_stride_bytes": 1 << 20, "l2_promotion": 256}
    plan = blockscale(*flags(dtype="bf16", swizzle=64, **changes), "--fill-nan")
    assert [one["stride_bytes"] for one in plan["map"]["dimensions"]] == [0, 8448, 1 << 20]
    assert [plan["map"][key] for key in ("swizzle_bytes", "l2_promotion_bytes", "fill_nan")] == [64, 256, True]
    assert len(plan["ctas"][0]["copies"]) == 128 * 2 // 64
    assert blockscale(*flags(), "--column-major")["map"]["dimensions"][0]["axis"] == "row"
    assert blockscale(*flags(dtype="e2m1", internal_type="e2m1_padded"))["smem_bytes"] == 128 * 128
    assert blockscale(*flags(arch="12.0", transfer="gather4"))["map"]["dimensions"][1]["box"] == 1


def test_the_layout_that_it_prints_can_be_given_back():
    plan = blockscale(*flags(dtype="bf16", swizzle=64))
    assert (
        blockscale(*flags(dtype="bf16", swizzle=64, smem_rows=plan["smem_rows"], smem_cols=plan["smem_cols"])) == plan
    )


def test_text():
    lines = attempt(*flags(cluster="2,4")).stdout.splitlines()
    assert lines[0] == "transfer  multicast of a on sm_100, in tiles of 128 x 128"
    assert lines[-1].split() == ["7", "1", "3", "3", "0x00aa", "0x00ea", "7", "16384", "12288", "(0,", "224)"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"arch": 120, "cluster": "2,1"}, "has no multicast"), ({"arch": 80}, "has no TMA"), ({"shape": "64,100"}, "16")],
)
def test_a_broken_rule_is_named(changes, expected):
    error = refusal(*flags(**changes))
    assert expected in error
    assert "(TMA rule: " in error


@pytest.mark.parametrize(
    "changes",
    [
        {"shape": 4096},
        {"tile": "128,128,x"},
        {"cluster": "2,2,1"},
        {"dtype": "fp3"},
        {"operand": "d"},
        {"smem_rows": 8},
    ],
)
def test_wrong_usage(changes):
    (name,) = changes
    assert f"--{name.replace('_', '-')}" in refusal(*flags(**changes), status=2)
