"""The tables of the checkpoint tools."""

from bench.report import tables
from bench.report.rows import of_suite, provenance
from bench.results import Json

WORK = {
    "inspect": "`inspect`, {:,} tensors",
    "quantize_large": "`quantize` to NVFP4, {} MiB of BF16 in matrices of 32 MiB",
    "quantize_tiny": "`quantize` to NVFP4, {:,} tiny tensors",
    "refusal": "refusing a model past a limit, under a cap of 1 GiB: the slowest of {}",
}


def _cost_line(row: Json) -> list[str]:
    seconds = [f"{row[key] / 1e6:.2f}" for key in ("us", "cpu_us")]
    return [WORK[row["case"]].format(row["size"]), *seconds, f"{row['peak_mib']:.0f}"]


def _peer_line(row: Json) -> list[str]:
    us, peer_us = row["us"], row["peers_us"]["compressed_tensors"]
    times = [f"{us / 1e6:.2f}", f"{peer_us / 1e6:.2f}", f"{peer_us / us:.{int(peer_us < 10 * us)}f}"]
    return [f"{row['case'].upper()}, {row['size']} MiB", *times, f"{row['bytes_equal']:.2%}", row["peer_version"]]


def tools(results: Json) -> str:
    costs, races = of_suite(results, "checkpoint_tools"), of_suite(results, "quantize")
    costs.sort(key=lambda row: (list(WORK).index(row["case"]), row["size"]))
    header = ["`compressed-tensors` dialect: wall s", "`quantize`", "compressed-tensors", "times as fast"]
    parts = [
        tables.table(["case", "wall s", "CPU s", "peak MiB"], list(map(_cost_line, costs))),
        tables.table([*header, "bytes equal", "its version"], list(map(_peer_line, races))),
    ]
    return tables.captioned("\n\n".join(filter(None, parts)), provenance(results, costs + races))


def scale_search(results: Json) -> str:
    def line(row: Json) -> list[str]:
        model, format = row["case"].split("/")
        return [model, format.upper(), f"{row['absmax_rel_error']:.4f}", f"{row['rel_error']:.4f}"]

    rows = of_suite(results, "scale_search")
    table = tables.table(["model, `modelopt` dialect", "format", "absmax", "searched"], list(map(line, rows)))
    return tables.captioned(
        table, f"{provenance(results, rows)} `python -m bench.scale_search MODEL` measures it again."
    )
