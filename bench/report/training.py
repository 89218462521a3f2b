"""The tables of the fused norm and of training."""

from bench.report.rows import of_suite, provenance
from bench.report.tables import captioned, table
from bench.results import Json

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


def _linear_table(row: Json) -> str:
    features = row["case"].split("/")[1]
    lines = [["microseconds", f"{row['us']:.0f}", f"{row['peers_us']['torch_bf16']:.0f}"]]
    for label, key in (("MiB saved for the backward pass", "saved_bytes"), ("MiB at the peak, in all", "peak_bytes")):
        lines.append([label, *(f"{row[key][name] / 2**20:.0f}" for name in ("blockscale", "torch_bf16"))])
    return table([f"`Linear({features}, {features})` on {row['size']} rows, both passes", "MXFP8", "BF16"], lines)


def _loss_table(row: Json) -> str:
    losses = [f"{row['nats_per_byte'][name]:.3f}" for name in ("blockscale", "torch_bf16")]
    header = [f"`{row['case']}`, with its defaults", "MXFP8", "BF16"]
    return table(header, [["final loss on held-out text, nats per byte", *losses]])


def markdown(results: Json) -> str:
    norms, linears, losses = (of_suite(results, suite) for suite in ("rmsnorm", "train", "convergence"))
    norms.sort(key=lambda row: list(WORK).index(row["case"].split("/")[0]))
    header = ["RMSNorm", "shape", "µs", "copy time", *PEERS.values(), "over the copy time"]
    header += [f"speed over {label}" for label in PEERS.values()]
    parts = [
        captioned(table(header, list(map(_norm_line, norms))), provenance(results, norms)),
        *(captioned(_linear_table(row), provenance(results, [row])) for row in linears),
        *(captioned(_loss_table(row), provenance(results, [row])) for row in losses),
    ]
    return "\n\n".join(filter(None, parts))
