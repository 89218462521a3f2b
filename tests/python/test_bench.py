"""What `bench` reports. How fast the kernels are is no test's business."""

import contextlib
import csv
import json
import os
import pty
import resource
import signal
import subprocess
import time
from html.parser import HTMLParser

import pytest
from command import COMMAND, TOLERANCE, attempt, blockscale, refusal

BENCH = ["bench", "--operation=moe", "--model=qwen3-30b"]
SMALL = ["--n=64", "--k=128"]
BRIEF = ["--profiling-iterations=3", "--device=cpu"]
OPERATIONS = ["gemm", "grouped_gemm", "block_scaled_gemm", "moe", "route", "quantize", "dequantize", "rmsnorm"]
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"]


def planned(*flags):
    return blockscale("bench", *flags, "--mode=dry_run", "--device=cpu")["rows"]


def checked(*flags, device="cpu"):
    rows = blockscale("bench", *flags, "--mode=trace", f"--device={device}", "--providers=blockscale")["rows"]
    assert [row["disposition"] for row in rows] == ["passed"] * len(rows)
    return rows


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_a_checked_row_for_each_batch_size(target):
    device, dtype = target
    name = "f32" if dtype.itemsize == 4 else "bf16"
    rows = blockscale(*BENCH, "--tokens=1,4", f"--device={device}", f"--dtype={name}")["rows"]
    # Four tokens that each choose 8 of 128 experts touch 128 * (1 - (15/16)^4) = 29.1 of them.
    assert [(row["size"], row["experts_in_use"]) for row in rows] == [(1, 8), (4, 29)]
    for row in rows:
        assert (row["suite"], row["case"], row["activations"]) == ("moe", "qwen3-30b", name)
        assert (row["selected"], row["ok"]) == (True, True)
        assert 0 < row["rel_error"] < TOLERANCE[dtype]
        assert min(row["us"], row["floor_us"], row["estimate_us"]) > 0


def test_globs_force_kernels_and_mark_the_selected_one():
    rows = blockscale("bench", "--operation=moe", *SMALL, "--tokens=1", *BRIEF, "--kernels=nothing,cpu_*")["rows"]
    kernels = [row["kernel"] for row in rows]
    assert "cpu_portable" in kernels
    assert len(set(kernels)) == len(kernels)
    assert [row for row in rows if row["selected"]] == [min(rows, key=lambda row: row["estimate_us"])]
    assert len({row["floor_us"] for row in rows}) == 1


def test_8_bit_activations_run_their_own_kernels():
    rows = blockscale(*BENCH, "--tokens=2", "--device=cpu", "--activations=int8", "--kernels=*", "--mode=trace")["rows"]
    assert "cpu_portable_int8" in [row["kernel"] for row in rows]
    for row in rows:
        assert (row["kernel"][-5:], row["activations"], row["ok"]) == ("_int8", "int8", True)


@pytest.mark.parametrize("routing", ["zipf", "hot"])
def test_skewed_routing_touches_fewer_experts(routing):
    (row,) = blockscale(*BENCH, "--tokens=8", f"--routing={routing}", "--mode=trace")["rows"]
    assert (row["routing"], row["ok"]) == (routing, True)
    assert 8 < row["experts_in_use"] < 128 * (1 - (15 / 16) ** 8) - 1


def test_every_kernel_of_every_operation_is_checked(target):
    device, dtype = target
    flags = [f"--operation={','.join(OPERATIONS)}", f"--dtype={'f32' if dtype.itemsize == 4 else 'bf16'}"]
    rows = checked(*flags, f"--format={','.join(FORMATS)}", "--m=1,70", *SMALL, "--kernels=*", device=device)
    assert list(dict.fromkeys(row["suite"] for row in rows)) == OPERATIONS
    assert {row["format"] for row in rows} == {*FORMATS, None}
    assert all(row["rel_error"] <= row["tolerance"] <= TOLERANCE[dtype] for row in rows)
    assert all(row["rel_error"] > 0 for row in rows if row["suite"] == "gemm")
    if device == "cpu":
        rows += checked("--operation=gemm,moe", "--m=300", *SMALL, "--kernels=*", "--activations=int8")
        listed = blockscale("bench", *flags, "--mode=enumerate", "--kernels=cpu_*")["kernels"]
        # Some instruction sets are missing from any one CPU.
        everywhere = {kernel["name"] for kernel in listed if not kernel["name"].startswith(("cpu_avx", "cpu_neon"))}
        assert everywhere <= {row["kernel"] for row in rows}


def test_a_timed_row():
    flags = ["--operation=gemm,quantize,dequantize,rmsnorm,route", "--m=8", *SMALL, "--warmup-iterations=2"]
    report = blockscale("bench", *flags, "--profiling-iterations=7", "--device=cpu")
    assert (report["complete"], report["cublas"]) == (True, None)
    for row in report["rows"]:
        assert (row["iterations"], row["ok"]) == (7, True)
        assert 0 < row["min_us"] <= row["us"] <= row["max_us"]
        # The quartiles may be the extremes themselves, so this divides as the command does, and rounds alike.
        assert 0 <= row["spread"] <= (row["max_us"] - row["min_us"]) / row["us"]
        assert row["floor_share"] == pytest.approx(row["floor_us"] / row["us"])
        assert row["floor_us"] >= row["flops"] / report["tflops"] / 1e6 * (1 - 1e-9)
    values = 8 * 128
    assert [(row["case"], row["bytes"], row["flops"]) for row in report["rows"]] == [
        ("nvfp4 n=64 k=128", 2 * values + 64 * (64 + 8) + 2 * 8 * 64, 2 * values * 64),
        ("nvfp4 k=128", 2 * values + 8 * (64 + 8), 0),
        ("nvfp4 k=128", 2 * values + 8 * (64 + 8), 0),
        ("train mxfp8 k=128", 2 * values + 2 * 128 + 4 * 8 + 2 * 8 * (128 + 4), 0),
        ("eval mxfp8 k=128", 2 * values + 2 * 128 + 4 * 8 + 8 * (128 + 4), 0),
        ("backward k=128", 3 * 2 * values + 2 * 128 + 4 * 8 + 4 * 128, 0),
        ("experts=8 top-k=2", 2 * 8 * 8 + 8 * 2 * 8, 0),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        ["--operation=gemm,grouped_gemm", "--m=40", *SMALL],
        ["--operation=block_scaled_gemm", "--m=40", *SMALL, "--alpha=2", "--beta=0,0.5", "--D=f32"],
        ["--operation=grouped_gemm", "--problem-sizes=[40x64x128][0x8x32][3x24x64]", "--D=f16"],
    ],
)
def test_cublas_is_checked_and_timed_beside_each_gemm(flags):
    rows = blockscale("bench", *flags, "--device=cuda", "--providers=blockscale,cublas")["rows"]
    assert [row["provider"] for row in rows] == ["blockscale", "cuBLAS"] * (len(rows) // 2)
    assert all(row["ok"] and row["us"] > 0 for row in rows)


def test_a_wrong_answer_fails_and_is_not_drawn(tmp_path):
    # F16 cannot hold the second product.
    flags = ["--operation=block_scaled_gemm", "--m=4", *SMALL, "--D=f16", "--alpha=1,1e9", *BRIEF]
    result = attempt("bench", *flags, f"--output={tmp_path}/out", f"--report={tmp_path}/out.html")
    assert (result.returncode, result.stderr) == (1, "blockscale: 1 of 2 rows do not match the reference\n")
    assert result.stdout.count("MISMATCH") == 1
    assert [row["Disposition"] for row in read_csv(tmp_path / "out.block_scaled_gemm.csv")] == ["passed", "incorrect"]
    page = Page(tmp_path / "out.html")
    assert "wrong answer: 1" in page.text
    assert page.tags.count("circle") == 1


def test_lists_and_ranges_multiply():
    rows = planned("--operation=blockScaledGemm", "--m=256:768:256,5", "--problem-size::n=1:20:x4", "--beta=0,2.5")
    assert [(row["beta"], row["n"], row["size"], row["k"]) for row in rows] == [
        (beta, n, m, 1024) for beta in (0, 2.5) for n in (1, 4, 16) for m in (256, 512, 768, 5)
    ]
    assert {(row["disposition"], row["us"], row["ok"]) for row in rows} == {("not_run", None, None)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--operation=gemm", "--A=f16:row", "--B=fe4m3:column"], ("f16", "mxfp8", "f16")),
        (["--operation=gemm", "--alpha=1"], ("nvfp4", "nvfp4", "bf16")),
        (["--operation=gemm", "--A=fe4m3", "--B=fe2m1", "--C=void", "--D=f32:*"], ("mxfp8", "mxfp4", "f32")),
        (["--operation=block_scaled_gemm", "--A=fe2m1", "--B=*"], ("nvfp4", "nvfp4", "bf16")),
        (["--operation=block_scaled_gemm", "--A=fe2m1", "--format=mxfp4"], ("mxfp4", "mxfp4", "bf16")),
        (["--operation=block_scaled_gemm", "--A=fe5m2"], ("mxfp8_e5m2", "mxfp8_e5m2", "bf16")),
        (["--A=f8", "--B=f4"], ("mxfp8", "mxfp4", "bf16")),
        (["--A=f8", "--B=fe4m3", "--runtime_input_datatype_a=e5m2"], ("mxfp8_e5m2", "mxfp8", "bf16")),
        (["--operation=GroupedGemm", "--kernels=*ue8m0xe2m1*"], ("mxfp4", "mxfp4", "bf16")),
        (["--operation=GroupedGemm", "--kernels=cutlass3x*ue8m0xf8_ue8m0xf4*"], ("mxfp8", "mxfp4", "bf16")),
    ],
)
def test_types_as_cutlass_profiler_names_them(flags, expected):
    assert {(row["activations"], row["format"], row["dtype"]) for row in planned(*flags)} == {expected}


def test_groups_with_their_own_sizes(tmp_path):
    (tmp_path / "sizes.txt").write_bytes(b"\xef\xbb\xbf# From Windows\r\n0x8x32\r\n\r\n 33x40x64 \r\n5x7x16")
    for sizes in ("--problem-sizes=[0x8x32][33x40x64][5x7x16]", f"--problem-sizes-file={tmp_path}/sizes.txt"):
        (row,) = checked("--operation=grouped_gemm", sizes, "--alpha=-2", "--beta=0.5")
        assert (row["groups"], row["problem_sizes"]) == (3, [[0, 8, 32], [33, 40, 64], [5, 7, 16]])
        assert row["flops"] == 2 * (33 * 40 * 64 + 5 * 7 * 16)
    assert [
        row["groups"] for row in planned("--operation=grouped_gemm", "--problem-sizes=[8x8x32],[8x8x32][8x8x32]")
    ] == [1, 2]


def test_tuning_flags_are_ignored_aloud():
    flags = ["--operation=gemm", "--cta_m=128", "--dist=uniform,min:0,max:3", "--use_pdl", "--error-on-no-match"]
    result = attempt("bench", *flags, "--mode=dry_run", "--verbose=false", "--device=cpu")
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr == "blockscale: ignoring what has no meaning here: --cta_m, --dist, --use_pdl\n"


def test_cutlass_profilers_long_names():
    ignored = ["--accumulator-type=f32", "--threadblock-shape::m=128", "--use-pdl=1", "--initialization-provider=host"]
    flags = ["--function=Gemm", "--epilogue::alpha=2", "--problem-size::k=64", "--providers=CUTLASS", "--device=cpu"]
    result = attempt("bench", *flags, *ignored, "--mode=dry_run", "--json")
    assert all(flag.partition("=")[0] in result.stderr for flag in ignored)
    assert [(row["alpha"], row["k"]) for row in json.loads(result.stdout)["rows"]] == [(2, 64)]
    assert "there is no GPU 99" in refusal("bench", "--device=99")
    assert "a sweep runs on one GPU" in refusal("bench", "--devices=0,1", status=2)


def test_the_operation_follows_from_the_other_flags():
    implied = {"--m=1": "gemm", "--kernels=*ue4m3xe2m1*": "block_scaled_gemm", "--model=qwen3-30b": "moe"}
    assert {flag: planned(flag)[0]["suite"] for flag in implied} == implied
    assert "--operation is required" in refusal("explain", status=2)


def test_models_lists_the_layers_that_bench_runs():
    models = blockscale("models")["models"]
    rows = planned("--tokens=1", f"--model={','.join(model['name'] for model in models)}")
    assert [(row["case"], row["format"], row["k"], row["n"]) for row in rows] == [
        (model["name"], model["format"], model["hidden"], model["intermediate"]) for model in models
    ]
    assert len(attempt("models").stdout.splitlines()) == 1 + len(models) > 4


def test_random_sizes_keep_to_their_limits():
    sizes = [row["size"] for row in planned("--m=rand:20:64:512:32")]
    assert len(sizes) == 20 and len(set(sizes)) > 5
    assert all(64 <= size <= 512 and size % 32 == 0 for size in sizes)
    assert all(16 <= row["size"] <= 64 for row in planned("--m=randlg2:9:4:6"))


def test_a_filter_matches_part_of_a_name_unless_it_is_a_whole_one():
    def listed(*flags):
        return attempt("bench", "--operation=gemm", "--mode=enumerate", *flags).stdout.split()

    assert listed("--kernels=portable") == ["cpu_portable", "cpu_portable_int8"]
    assert listed("--kernels=cpu_portable") == ["cpu_portable"]
    assert listed("--kernels=u_port*int") == ["cpu_portable_int8"]
    assert listed("--kernels=portable", "--ignore-kernels=int8") == ["cpu_portable"]


def test_enumerated_names_can_be_given_back(tmp_path):
    names = attempt("bench", "--operation=gemm", "--mode=enumerate", "--kernels=*portable*").stdout
    assert names == "cpu_portable\ncpu_portable_int8\n"
    (tmp_path / "kernels.txt").write_text(names)
    rows = planned("--operation=gemm", f"--kernels-file={tmp_path}/kernels.txt")
    assert [row["kernel"] for row in rows] == ["cpu_portable"]
    rows = planned("--operation=gemm", "--ignore-kernels=cpu_avx*,cpu_neon*")
    assert [row["kernel"] for row in rows] == ["cpu_portable"]


def test_csv_has_cutlass_profilers_columns_and_units(tmp_path):
    flags = ["--operation=block_scaled_gemm", "--m=8", *SMALL, "--beta=1", "--tags=card:mine", *BRIEF]
    (wanted,) = blockscale("bench", *flags, f"--output={tmp_path}/x.csv")["rows"]
    (row,) = read_csv(tmp_path / "x.block_scaled_gemm.csv")
    assert ",".join(list(row)[:7]) == "card,Problem,Provider,OperationKind,Operation,Disposition,Status"
    assert ",".join(list(row)[-6:]) == "Bytes,Flops,Flops/Byte,Runtime,GB/s,GFLOPs"
    assert [row[key] for key in ("card", "Problem", "Disposition", "m", "n", "k", "A", "B", "D", "beta")] == [
        *("mine", "1", "passed", "8", "64", "128"),
        *("fe2m1:row", "fe2m1:column", "bf16:row", "1"),
    ]
    size, flops, seconds = (8 + 64) * (64 + 8) + 2 * 2 * 8 * 64, 2 * 8 * 64 * (128 + 1), wanted["us"] / 1e6
    assert [float(value) for value in list(row.values())[-6:]] == pytest.approx(
        [size, flops, flops // size, seconds * 1e3, size / 2**30 / seconds, flops / 1e9 / seconds], rel=1e-5
    )


def test_appending_needs_the_same_columns(tmp_path):
    flags = ["bench", "--operation=gemm", "--mode=dry_run", "--device=cpu", f"--output={tmp_path}/x", "--append=true"]
    for size in (1, 2):
        blockscale(*flags, f"--m={size}")
    assert "it has other columns" in refusal(*flags, "--tags=card:mine")
    assert [row["m"] for row in read_csv(tmp_path / "x.gemm.csv")] == ["1", "2"]


def test_sweeps_that_append_at_once_keep_all_their_rows(tmp_path):
    flags = ["bench", "--mode=dry_run", "--device=cpu", f"--output={tmp_path}/x", "--append", "--verbose=false"]
    sweeps = [subprocess.Popen([COMMAND, *flags, f"--m={first}:{first + 299}"]) for first in (1, 301, 601, 901)]
    assert [sweep.wait() for sweep in sweeps] == [0] * 4
    assert sorted(int(row["m"]) for row in read_csv(tmp_path / "x.gemm.csv")) == list(range(1, 1201))


def limit(kind, amount):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}


def test_a_full_disk_leaves_only_whole_rows(tmp_path):
    flags = ["bench", "--mode=dry_run", "--device=cpu", f"--output={tmp_path}/x", "--m=1:20", "--verbose=false"]
    assert "cannot write" in refusal(*flags, **limit(resource.RLIMIT_FSIZE, 1000))
    kept = (tmp_path / "x.gemm.csv").read_text()
    assert kept.endswith("\n") and kept.count("\n") > 1
    assert "cannot write" in refusal(*flags, **limit(resource.RLIMIT_FSIZE, 100))
    assert (tmp_path / "x.gemm.csv").read_text() == kept


def test_json_is_utf8_whatever_the_tags_are():
    flags = ["bench", "--mode=dry_run", "--device=cpu", b"--tags=caf\xe9:\xff", "--json"]
    assert json.loads(subprocess.check_output([COMMAND, *flags]))["tags"] == {"caf\ufffd": "\ufffd"}


def test_a_tiny_case_needs_memory_only_for_the_caches_of_its_own_cores():
    def confine():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    result = attempt("bench", "--m=1", *SMALL, *BRIEF, preexec_fn=confine)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_report_is_one_page_with_charts(tmp_path):
    flags = ["--operation=gemm,quantize", "--m=1,4,16", *SMALL, "--format=nvfp4,mxfp4", *BRIEF]
    report = blockscale("bench", *flags, f"--report={tmp_path}/x.html", f"--output={tmp_path}/x.json")
    assert json.loads((tmp_path / "x.json").read_text()) == report
    page = Page(tmp_path / "x.html")
    # Each operation has a roofline and a chart for each format, and each row is on two of them.
    assert (page.tags.count("svg"), page.text.count("Roofline"), page.tags.count("circle")) == (6, 2, 24)
    assert page.tags.count("tr") == 12 + 2
    assert not page.attributes & {"src", "href"}
    assert "nan" not in (tmp_path / "x.html").read_text()


def test_names_stay_plain_text(tmp_path):
    tags = {"=sum": '=1+"2"', "markup": "</p><script>alert(1)</script>", "escape": "a\x1b[2J\nb", "number": "-1.5"}
    flags = ["--operation=gemm", "--m=1", *SMALL, *BRIEF, *(f"--tags={name}:{text}" for name, text in tags.items())]
    result = attempt(
        "bench", *flags, "--kernels=cpu_portable,<img>", f"--output={tmp_path}/x", f"--report={tmp_path}/x.html"
    )
    assert "\x1b" not in result.stdout
    assert r"a\x1b[2J\x0ab" in result.stdout
    (row,) = read_csv(tmp_path / "x.gemm.csv")
    assert list(row.items())[:4] == [
        ("'=sum", "'" + tags["=sum"]),
        ("markup", tags["markup"]),
        ("escape", r"a\x1b[2J\x0ab"),
        ("number", "-1.5"),
    ]
    page = Page(tmp_path / "x.html")
    assert not {"script", "img"} & set(page.tags)
    assert tags["markup"] in page.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_sweep_keeps_its_rows(tmp_path, number):
    flags = ["--operation=gemm", "--m=1:20000", *SMALL, *BRIEF, "--output=x", "--report=x.html", "--json"]
    rows = tmp_path / "x.gemm.csv"
    with subprocess.Popen(
        [COMMAND, "bench", *flags],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    ) as process:
        while process.poll() is None and not (rows.exists() and len(read_csv(rows)) >= 2):
            time.sleep(0.02)
        process.send_signal(number)
        printed = process.stdout.read()
    assert process.returncode == -number
    sizes = [int(row["m"]) for row in read_csv(rows) if row["GFLOPs"]]
    assert len(sizes) >= 2
    assert sizes == list(range(1, len(sizes) + 1))
    assert "of the sweep's 20000 rows" in Page(tmp_path / "x.html").text
    if number != signal.SIGKILL:
        report = json.loads(printed)
        assert (report["error"], report["complete"]) == ("interrupted", False)
        assert [row["size"] for row in report["rows"]] == sizes
        assert Page(tmp_path / "x.html").tags.count("tr") == 1 + len(sizes)


def test_an_error_keeps_the_rows_before_it():
    result = attempt("bench", "--operation=quantize", "--m=1,16777216", "--k=1048576", "--mode=trace", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, [row["ok"] for row in report["rows"]]) == (1, [True])
    assert "GiB of host memory" in report["error"]


def test_a_refused_sweep_leaves_earlier_files_alone(tmp_path):
    for name in ("x.gemm.csv", "x.html"):
        (tmp_path / name).write_text("earlier")
    flags = ["bench", "--operation=gemm", "--device=cpu", "--output=x"]
    refusal(*flags, "--report=x.html", "--kernels=none", cwd=tmp_path)
    assert "cannot write missing/x.html" in refusal(*flags, "--report=missing/x.html", cwd=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2


def test_progress_is_shown_on_a_terminal():
    ours, theirs = pty.openpty()
    flags = ["--operation=gemm", "--m=1,2", "--mode=dry_run", "--device=cpu", "--json"]
    subprocess.run([COMMAND, "bench", *flags], stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece
    assert b"50%" in shown
    assert shown.endswith(b"\r\x1b[K")


def test_table():
    *_, heading, header, row = attempt("bench", "--operation=moe", *SMALL, "--tokens=1", *BRIEF).stdout.splitlines()
    assert heading == "moe: bf16 activations, uniform routing"
    assert header.split()[:6] == ["case", "m", "us", "spread", "floor_us", "of_floor"]
    assert row.split()[:6] == ["nvfp4", "experts=8", "top-k=2", "n=64", "k=128", "1"]
    assert " * cpu_" in row


def test_a_filter_that_matches_nothing_fails():
    assert "--kernels=sm90_* matches no kernel" in refusal(*BENCH, "--device=cpu", "--kernels=sm90_*")
    assert "takes int8 activations" in refusal(*BENCH, "--device=cpu", "--kernels=*_int8")
    assert "matches no kernel" in refusal(*BENCH, "--mode=enumerate", "--ignore-kernels=*")
    assert "leaves nothing to run" in refusal("bench", "--operation=gemm", "--device=cpu", "--providers=cublas")


@pytest.mark.parametrize(
    "flag", ["--operation=sort", "--model=gpt-5", "--tokens=0", "--tokens=4,x", "--routing=even", "--dtype=fp8"]
)
def test_wrong_usage(flag):
    name = flag.partition("=")[0]
    assert name in refusal(*[word for word in BENCH if not word.startswith(name)], flag, status=2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("gemm --m=8:4", "the range 8:4 ends before it starts"),
        ("gemm --m=1:8:0", "the step of --m is 0"),
        ("gemm --m=1:8:x1", "the step of --m is 1"),
        ("gemm --m=1:16777216", "the limit of 100000"),
        ("gemm --m=1:1000 --n=1:1000", "the limit of 100000 cases"),
        ("gemm --k=99999999999999999999", "the limit of 1048576"),
        ("gemm --alpha=nan", "'nan' is not a finite number"),
        ("gemm --A=fe2m1:column", "the only layout is row"),
        ("gemm --A=f16 --D=f32", "both f16 and f32 were given"),
        ("gemm --tags=plain", "'plain' is not COLUMN:TEXT"),
        ("gemm --append", "--append needs an --output"),
        ("block_scaled_gemm --A=bf16", "have a block-scaled A"),
        ("block_scaled_gemm --format=mxfp8 --k=48", "a multiple of mxfp8's block of 32"),
        ("grouped_gemm --problem-sizes=[1x2x32][4x4", "is not [MxNxK]"),
        ("grouped_gemm --problem-sizes=[0x2x32]", "only empty products"),
        ("grouped_gemm --problem-sizes=[1x2x32] --m=4", "takes the place of --m"),
        ("quantize --n=64", "--n is not for quantize"),
        ("moe --groups=2 --top-k=3", "only 2 experts"),
        ("rmsnorm --format=nvfp4 --pass=train", "takes mxfp8, not nvfp4"),
    ],
)
def test_problems_that_make_no_sense(flags, expected):
    assert expected in refusal("bench", *f"--operation={flags}".split(), "--device=cpu", status=2)
