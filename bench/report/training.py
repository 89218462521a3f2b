"""The tables of the fused norm and of training."""

from collections.abc import Callable

from bench.report.rows import of_suite, provenance
from bench.report.tables import captioned, quotient, table, time
from bench.results import Json

NAMES = ("blockscale", "torch_bf16")
PEERS = {"torch_compile": "`torch.compile`", "quack": "quack"}
WORK = {
    "train": "rows and columns",
    "train_f32": "the same, FP32 intermediate",
    "eval": "rows only",
    "backward": "backward",
}


def _norm_line(row: Json) -> list[str]:
    name, cols = row["case"].split("/")
    us, floor, peers = row["us"], row["floor_us"], [row["peers_us"].get(peer) for peer in PEERS]
    times = ["" if time is None else f"{time:.1f}" for time in (us, floor, *peers)]
    speeds = ["" if peer is None else f"{peer / us:.2f}" for peer in peers]
    return [WORK[name], f"{row['size']}x{cols}", *times, f"{us / floor:.2f}", *speeds]


def _beside(ours: float | None, theirs: float | None) -> list[str]:
    return [time(ours), time(theirs), quotient(theirs, ours)]


def _linear_table(rows: list[Json]) -> str:
    def of_each(label: str, cell: Callable[[Json], str]) -> list[str]:
        return [label, *map(cell, rows)]

    def mebibytes(key: str, *names: str) -> Callable[[Json], str]:
        return lambda row: ", ".join(f"{row[key][name] / 2**20:.0f}" for name in names)

    def eager(row: Json) -> str:
        return ", ".join(time(row["eager_us"][name]) for name in NAMES) if "eager_us" in row else ""

    lines = [
        of_each("MXFP8, µs", lambda row: time(row["us"])),
        of_each("BF16, µs", lambda row: time(row["peers_us"]["torch_bf16"])),
        of_each("speed over BF16", lambda row: quotient(row["peers_us"]["torch_bf16"], row["us"])),
        of_each("with a kept weight, µs", lambda row: time(row["kept_weight_us"])),
        of_each("with `fold=False`, µs", lambda row: time(row["exact_us"])),
        of_each("without a graph, µs: MXFP8, BF16", eager),
        of_each("MiB saved for the backward pass: MXFP8, BF16", mebibytes("saved_bytes", *NAMES)),
        of_each(
            "MiB at the peak: MXFP8, with a kept weight, BF16",
            mebibytes("peak_bytes", NAMES[0], "kept_weight", NAMES[1]),
        ),
    ]
    header = of_each("`Linear`: rows x outputs x inputs", lambda row: f"{row['size']}x{row['case'].split('/')[1]}")
    return table(header, lines if rows else [])


def _experts_table(rows: list[Json]) -> str:
    lines = [
        [f"{row['case'].split('/')[1]}, {row['size']} tokens{way}", *_beside(*times)]
        for row in rows
        for way, times in (
            ("", (row["us"], row["peers_us"]["torch_bf16"])),
            (", both under `torch.compile`", (row.get("compiled_us"), row["peers_us"].get("torch_compile"))),
            (", the six products alone", [row["products_us"][name] for name in NAMES]),
        )
    ]
    return table(["experts", "MXFP8, µs", "BF16, µs", "speed over BF16"], lines)


def _loss_table(row: Json) -> str:
    losses = [f"{row['nats_per_byte'][name]:.3f}" for name in NAMES]
    header = [f"`{row['case']}`, with its defaults", "MXFP8", "BF16"]
    return table(header, [["final loss on held-out text, nats per byte", *losses]])


def markdown(results: Json) -> str:
    norms = sorted(of_suite(results, "rmsnorm"), key=lambda row: list(WORK).index(row["case"].split("/")[0]))
    header = ["RMSNorm", "shape", "µs", "copy time", *PEERS.values(), "over the copy time"]
    header += [f"speed over {label}" for label in PEERS.values()]
    return captioned(table(header, list(map(_norm_line, norms))), provenance(results, norms))


def _of_kind(results: Json, kind: str) -> list[Json]:
    return [row for row in of_suite(results, "train") if row["case"].startswith(f"{kind}/")]


def layers(results: Json) -> str:
    parts = [_linear_table(_of_kind(results, "linear")), _experts_table(_of_kind(results, "experts"))]
    parts += map(_loss_table, of_suite(results, "convergence"))
    return captioned("\n\n".join(filter(None, parts)), provenance(results, of_suite(results, "train", "convergence")))


def lora(results: Json) -> str:
    rows = of_suite(results, "lora")
    experts = [
        [
            f"{row['case']}, {row['size']} tokens",
            *_beside(row["us"], row["peers_us"]["torch_bf16"]),
            time(row["peers_us"].get("torch_compile")),
            quotient(row["us"], row["forward_us"]),
        ]
        for row in rows
        if "forward_us" in row
    ]
    steps = [
        [
            f"{row['case'].split('/')[0]}, {row['size']} tokens, rank {row['rank']}",
            f"{row['us'] / 1e3:.0f}",
            *(f"{row[key] / 1e9:.1f}" for key in ("peak_allocated_bytes", "peak_reserved_bytes")),
        ]
        for row in rows
        if "rank" in row
    ]
    header = [
        "both passes through a layer",
        "packed, µs",
        "BF16, µs",
        "speed over BF16",
        "BF16 under `torch.compile`, µs",
    ]
    parts = [
        table([*header, "over our forward pass"], experts),
        table(["a LoRA step", "ms", "GB allocated at the peak", "GB reserved"], steps),
    ]
    return captioned("\n\n".join(filter(None, parts)), provenance(results, rows))
