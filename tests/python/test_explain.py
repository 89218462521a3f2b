"""What `explain` says would run, with no GPU present."""

import json
import os

import pytest
from command import attempt, blockscale, refusal

GROUPED = ["--operation=grouped_gemm", "--format=nvfp4", "--m=1024", "--n=768", "--k=5120", "--groups=8"]
OPERATIONS = ["gemm", "grouped_gemm", "block_scaled_gemm", "moe", "route", "quantize", "dequantize", "rmsnorm"]


@pytest.fixture(scope="module")
def build():
    return blockscale("doctor")


def explain(*flags):
    """The report, and the error if nothing can run."""
    result = attempt("explain", *flags, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == (1 if report["selected"] is None else 0)
    return report, result.stderr


def need_target(build, target):
    if target not in build["targets"]:
        pytest.skip(f"this build has no code for {target}")


@pytest.mark.parametrize(("arch", "target"), [(100, "100f"), (110, "110f"), (121, "120f")])
@pytest.mark.parametrize(
    ("flags", "operands"),
    [
        ("--operation=moe --model=gpt-oss-120b --tokens=1 --activations=mxfp8", "mxfp4_mxfp8"),
        ("--operation=gemm --format=nvfp4 --activations=nvfp4", "nvfp4_nvfp4"),
        ("--operation=block_scaled_gemm --format=nvfp4", "matmul_nvfp4_nvfp4"),
        ("--operation=block_scaled_gemm --A=fe4m3 --B=fe2m1", "matmul_mxfp8_mxfp4"),
    ],
)
def test_block_scaled_operands_get_blackwells_own_kernels(build, arch, target, flags, operands):
    need_target(build, target)
    report, _ = explain("--arch", arch, *flags.split())
    assert report["selected"].startswith(f"sm{120 if arch > 120 else 100}_{operands}_")


@pytest.mark.parametrize("activations", ["as-given", "mxfp8"])
def test_sm120_takes_its_narrowest_tile_only_for_few_slots(build, activations):
    need_target(build, "120f")
    layer = ("--arch", 120, "--operation=moe", "--model=gpt-oss-20b", f"--activations={activations}")
    assert "_pingpong64_" in explain(*layer, "--tokens=16")[0]["selected"]
    assert "128_" in explain(*layer, "--tokens=8192")[0]["selected"]


@pytest.mark.parametrize(
    ("arch", "target", "flags", "kernel"),
    [
        (86, "80", "--operation=moe --model=gpt-oss-20b --tokens=1", "sm80_mxfp4_bf16_few"),
        (100, "100f", "--operation=moe --model=gpt-oss-20b --tokens=1", "blackwell_mxfp4_bf16_few"),
        (120, "120f", "--operation=moe --model=qwen3-30b --tokens=1", "blackwell_nvfp4_bf16_few"),
        (100, "100f", "--operation=moe --model=gpt-oss-20b --tokens=32", "_t32_gather4"),
        (100, "100f", "--operation=moe --model=gpt-oss-20b --tokens=8192", "_pair192_gather4"),
        (100, "100f", "--operation=moe --model=qwen3-30b --tokens=8192 --activations=nvfp4-static", "_pair256_gather4"),
        (100, "100f", "--operation=gemm --m=1 --n=4096 --k=8192 --activations=nvfp4", "_t32_split"),
        (120, "120f", "--operation=gemm --m=1 --n=4096 --k=8192 --activations=nvfp4", "_pingpong64_split"),
        (100, "100f", "--operation=block_scaled_gemm --m=8192 --n=8192 --k=8192", "_pair256"),
        (120, "120f", "--operation=block_scaled_gemm --m=8192 --n=8192 --k=8192", "_pingpong128"),
        (120, "120f", "--operation=block_scaled_gemm --m=64 --n=8192 --k=8192", "_pingpong128_a64"),
    ],
)
def test_each_size_gets_the_kernel_that_was_written_for_it(build, arch, target, flags, kernel):
    need_target(build, target)
    assert explain("--arch", arch, *flags.split())[0]["selected"].endswith(kernel)


@pytest.mark.parametrize(
    ("arch", "target"), [(100, "100f"), (103, "100f"), (110, "110f"), (120, "120f"), (121, "120f")]
)
def test_every_blackwell_has_the_kernels_for_decoding(build, arch, target):
    need_target(build, target)
    for flags, suffix in (("--operation=moe --tokens=1", "blackwell_nvfp4_bf16_few"), ("--operation=gemm", "_split")):
        report, _ = explain("--arch", arch, "--format=nvfp4", *flags.split())
        able = [kernel["name"] for kernel in report["kernels"] if kernel["supported"]]
        assert any(name.endswith(suffix) and not name.startswith("sm80") for name in able)


@pytest.mark.parametrize("arch", [80, 86, 87, 89, 90, 100, 103, 110, 120, 121])
def test_an_architecture_gets_a_kernel_that_fits_or_the_remedy(build, arch):
    (row,) = [row for row in build["architectures"] if row["arch"] == arch]
    report, error = explain("--arch", arch, *GROUPED)
    assert (report["arch"], report["smem_limit_bytes"]) == (arch, row["smem_bytes"])
    for kernel in report["kernels"]:
        assert kernel["supported"] == (kernel["reason"] == "")
        assert not kernel["supported"] or kernel["smem_bytes"] <= row["smem_bytes"]
    if row["built"]:
        assert report["selected"] in [kernel["name"] for kernel in report["kernels"] if kernel["supported"]]
        back_end = {8: "sm80_", 9: "sm90_", 10: "sm100_", 11: "sm100_", 12: "sm120_"}[arch // 10]
        from_ptx = row["target"] == "ptx"
        assert report["selected"].startswith("sm80_" if from_ptx else back_end)
        assert report["portable"] == (arch < 90 or from_ptx)
        assert report["portable_choice"].startswith("sm80_")
        assert (report["portable_choice"] == report["selected"]) == report["portable"]
        assert min(kernel["relative_cost"] for kernel in report["kernels"] if kernel["relative_cost"]) == 1
        quotes_times = any(kernel["estimate_us"] for kernel in report["kernels"])
        assert quotes_times == (row["evidence"] == "run on hardware" and not from_ptx)
    else:
        assert report["selected"] is None
        assert f"sm_{arch}" in error
        assert f"it holds {', '.join(build['targets'])}." in error
        assert f"-DBLOCKSCALE_TARGETS={row['target']}" in error


@pytest.mark.parametrize("arch", ["8.7", "sm_101", "130"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_gpu_without_a_target_gets_the_portable_kernels_ptx(build, arch, operation):
    report, error = explain("--arch", arch, f"--operation={operation}")
    assert report["target"] == "ptx"
    if "ptx" in build["targets"]:
        assert report["portable"]
    else:
        assert "-DBLOCKSCALE_TARGETS=ptx" in error


def test_says_why_a_gpu_runs_ptx(build):
    need_target(build, "ptx")
    assert "PTX, since blockscale has no target for sm_87\n" in attempt("explain", "--arch=87", *GROUPED).stdout
    forced = attempt("explain", "--arch=90", *GROUPED, env=os.environ | {"CUDA_FORCE_PTX_JIT": "1"}).stdout
    assert "PTX, since CUDA_FORCE_PTX_JIT is set\n" in forced
    assert "\nselected  sm80_" in forced


@pytest.mark.parametrize(
    ("typed", "arch"),
    [
        ("120", 120),
        ("12.1", 121),
        ("sm_120a", 120),
        ("SM_90A", 90),
        ("sm89", 89),
        ("compute_100f", 100),
        ("11.0a", 110),
    ],
)
def test_architectures_as_people_type_them(typed, arch):
    assert explain("--arch", typed, *GROUPED)[0]["arch"] == arch


@pytest.mark.parametrize("typed", ["75", "12", "1.20", "1300", "sm_", "120x", "blackwell"])
def test_an_unknown_architecture_lists_the_known(typed):
    assert f"--arch: {typed} is not one of 80, " in refusal("explain", "--arch", typed, *GROUPED, status=2)


def test_each_other_kernel_has_its_reason_or_a_higher_estimate(build):
    need_target(build, "90a")
    report, _ = explain("--arch=90", *GROUPED)
    kernels = {kernel["name"]: kernel for kernel in report["kernels"]}
    assert kernels["sm90_mxfp4_bf16_t16"]["reason"] == "takes mxfp4, not nvfp4"
    assert kernels["sm90_nvfp4_f16_t16"]["reason"] == "takes f16, not bf16"
    assert "written for target cpu" in kernels["cpu_portable"]["reason"]
    estimates = {name: kernel["estimate_us"] for name, kernel in kernels.items() if kernel["estimate_us"]}
    assert len(estimates) > 1
    assert all(name.startswith("sm90_") for name in estimates), "a fallback has a rank, not a time"
    assert report["selected"] == min(estimates, key=estimates.get)


def test_the_choice_follows_the_size(build):
    need_target(build, "90a")
    few, many = (explain("--arch=90", "--operation=moe", f"--tokens={tokens}")[0] for tokens in (1, 8192))
    assert (few["selected"], many["selected"]) == ("sm90_mxfp4_bf16_few", "sm90_mxfp4_bf16_t160")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_it_selects_what_bench_runs(operation):
    flags = [f"--operation={operation}", "--m=3", *(["--model=qwen3-30b"] if operation in ("moe", "route") else [])]
    flags += ["--pass=backward"] if operation == "rmsnorm" else []
    (row,) = blockscale("bench", *flags, "--mode=dry_run", "--providers=blockscale")["rows"]
    assert explain(*flags)[0]["selected"] == row["kernel"]


def test_it_selects_what_a_plan_runs():
    flags = ["--model=qwen3-30b", "--tokens=2"]
    assert explain("--operation=moe", *flags)[0]["selected"] == blockscale("run", *flags)["kernel"]


def test_text_puts_the_selected_kernel_first():
    lines = attempt("explain", "--device=cpu", *GROUPED).stdout.splitlines()
    assert lines[1] == "problem   grouped_gemm: bf16 activations; nvfp4 groups=8 m=1024 n=768 k=5120"
    assert lines[5].split()[:3] == [lines[2].split()[1], "0", "selected:"]
    assert any(line.endswith("no: takes int8 activations, not as-given") for line in lines)


def test_a_problem_that_no_kernel_takes(build):
    need_target(build, "90a")
    report, error = explain("--arch=90", "--operation=gemm", "--dtype=f32")
    assert not any(kernel["supported"] for kernel in report["kernels"])
    assert error == "blockscale: no kernel runs this problem on a typical sm_90 GPU\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--m=1,2"], "explain takes one problem, but these flags give 2"),
        (["--k=40"], "k is 40, but must be a multiple of nvfp4's block of 16"),
        (["--n=1048577"], "the limit of 1048576"),
        (["--arch=90", "--device=cpu"], "excludes"),
    ],
)
def test_wrong_usage(flags, expected):
    assert expected in refusal("explain", "--operation=gemm", *flags, status=2)
