"""The package's structs and enums against the header that it ships with."""

import ctypes
import re
import subprocess
from pathlib import Path

import blockscale
import pytest
from blockscale import _activations, _formats, _library, _ops, _packing

INCLUDE = Path(blockscale.cmake_prefix_path, "include")
HEADER = (INCLUDE / "blockscale/blockscale.h").read_text()


def expect_true_in_c(conditions):
    source = "#include <blockscale/blockscale.h>\n" + "".join(f"static_assert({one});\n" for one in conditions)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", INCLUDE, "-x", "c++", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def test_every_struct_has_the_headers_layout():
    structs = _library.Sized.__subclasses__()
    assert _library.MoeDesc in structs
    conditions = []
    for struct in structs:
        name = "blockscale" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), struct.__name__)
        conditions.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            conditions.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            conditions.append(f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}")
    expect_true_in_c(conditions)


def enumerators(type_name):
    """The header's enum that follows that typedef."""
    body = re.search(rf"typedef int32_t blockscale_{type_name};\s*enum \{{(.*?)\}};", HEADER, re.DOTALL)[1]
    return {name: int(value) for name, value in re.findall(r"BLOCKSCALE_(\w+) = (\d+)", body)}


@pytest.mark.parametrize(
    ("type_name", "table", "prefixes", "spellings"),
    [
        ("format", {name: row.number for name, row in _formats.FORMATS.items()}, "", {"mxfp8": "mxfp8_e4m3"}),
        ("recipe", _ops.RECIPES, "MX_|NVFP4_", {}),
        ("router", _ops.ROUTERS, "", {}),
        ("activations", _packing.ACTIVATIONS, "ACTIVATIONS_", {None: "as_given", "nvfp4-static": "nvfp4_static"}),
        ("activation_function", _activations.FUNCTIONS, "", {}),
    ],
)
def test_every_enum_has_the_headers_names_and_values(type_name, table, prefixes, spellings):
    theirs = {re.sub(f"^({prefixes})", "", name).lower(): value for name, value in enumerators(type_name).items()}
    assert {spellings.get(name, name): value for name, value in table.items()} == theirs


def test_types_and_statuses_have_the_headers_values():
    types = enumerators("dtype")
    ours = {str(dtype): value for dtype, value in _packing.DTYPES.items()}
    assert ours == {"torch.bfloat16": types["BF16"], "torch.float16": types["F16"], "torch.float32": types["F32"]}
    raised = {name: _library._EXCEPTIONS.get(value) for name, value in enumerators("status").items()}
    assert (
        raised.items()
        >= {
            "INVALID_ARGUMENT": ValueError,
            "UNSUPPORTED": NotImplementedError,
            "BAD_FILE": ValueError,
            "IO_ERROR": OSError,
            "OUT_OF_MEMORY": MemoryError,
        }.items()
    )


def test_every_activation_function_has_its_arithmetic():
    assert _activations._ARITHMETIC.keys() == _activations.FUNCTIONS.keys()
