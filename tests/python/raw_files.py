"""Safetensors files written byte by byte, in ways that the library would not write them."""

import json
import math
import struct

ITEM_BYTES = {"BF16": 2, "F32": 4}


def read_entries(path):
    """Name to (dtype, shape, data)."""
    contents = path.read_bytes()
    start = 8 + struct.unpack("<Q", contents[:8])[0]
    header = json.loads(contents[8:start])
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], contents[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def write_entries(path, entries, padding=0):
    """Data of None is a hole in the file: zeros that take no room. Gives each tensor's range of bytes."""
    header, end = {}, 0
    for name, (dtype, shape, data) in entries.items():
        size = math.prod(shape) * ITEM_BYTES.get(dtype, 1) if data is None else len(data)
        header[name] = {"data_offsets": [end, end + size], "shape": shape, "dtype": dtype}
        end += size
    text = json.dumps(header).encode() + b" " * padding
    start = 8 + len(text)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, (_, _, data) in entries.items():
            if data is not None:
                file.seek(start + header[name]["data_offsets"][0])
                file.write(data)
        file.truncate(start + end)
    return {name: [start + offset for offset in entry["data_offsets"]] for name, entry in header.items()}
