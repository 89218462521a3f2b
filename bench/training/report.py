"""Writes the training rows of a results file into the training page."""

from pathlib import Path

from bench.results import Json, read_json, replace_between, write_text
from bench.tables import table

ROOT = Path(__file__).resolve().parents[2]
BEGIN, END = "<!-- training-results:begin -->", "<!-- training-results:end -->"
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


def markdown(results: Json) -> str:
    norms = [row for row in results["rows"] if row["suite"] == "rmsnorm"]
    norms.sort(key=lambda row: list(WORK).index(row["case"].split("/")[0]))
    header = ["RMSNorm", "shape", "µs", "floor", *PEERS.values(), "time over the floor"]
    header += [f"speed over {label}" for label in PEERS.values()]
    linears = [_linear_table(row) for row in results["rows"] if row["suite"] == "train"]
    return "\n\n".join([f"{results['device']}.", table(header, list(map(_norm_line, norms))), *linears])


if __name__ == "__main__":
    page = ROOT / "docs/training.md"
    text = markdown(read_json(ROOT / "bench/results/h100.json"))
    write_text(page, replace_between(page.read_text(), BEGIN, END, text, page))
