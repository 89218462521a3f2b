"""What a shell script can pass by accident."""

import json
import os

import pytest
from command import attempt, blockscale, refusal


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--output=", "--tokens=1"], "--output= has no value"),
        (["--output", ""], "the argument after --output is empty"),
    ],
)
def test_an_empty_value_is_wrong_usage(quantized, tmp_path, words, expected):
    assert expected in refusal("run", quantized("mixtral"), *words, status=2, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_padded_numbers_are_decimal(quantized):
    assert blockscale("run", quantized("mixtral"), "--tokens=010", "--layer=00")["tokens"] == 10
    assert "has no layer 9;" in refusal("run", quantized("mixtral"), "--layer=09")
    rows = blockscale("bench", "--operation=moe", "--model=qwen3-30b", "--tokens=01,010")["rows"]
    assert [row["size"] for row in rows] == [1, 10]


def test_an_unknown_subcommand_is_named():
    assert refusal("polish", status=2).startswith("blockscale: The following argument was not expected: polish")


def test_a_path_that_is_not_utf8_leaves_the_report_valid():
    result = attempt("inspect", os.fsdecode(b"caf\xe9"), "--json", errors="surrogateescape")
    assert json.loads(result.stdout)["error"].startswith("caf\N{REPLACEMENT CHARACTER}: ")
