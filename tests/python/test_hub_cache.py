"""Hub names, in a cache that the test lays out as huggingface_hub does."""

import shutil

import pytest
from command import blockscale, refusal

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def cache(quantized, tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = tmp_path / "home/hub/models--some--model"
    shutil.copytree(quantized("mixtral"), model / "blobs")
    for folder in ("refs", f"snapshots/{COMMIT}"):
        (model / folder).mkdir(parents=True)
    for blob in (model / "blobs").iterdir():
        (model / "snapshots" / COMMIT / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (model / "refs/main").write_text(COMMIT)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", ["some/model", "some/model@main", f"some/model@{COMMIT}"])
def test_a_cached_name(name, tmp_path):
    assert blockscale("inspect", name)["family"] == "mixtral"
    assert blockscale("dequantize", name, tmp_path / "out")["converted"] > 0


@pytest.mark.usefixtures("cache")
def test_a_folder_of_that_name_comes_first(quantized, tmp_path):
    shutil.copytree(quantized("gpt_oss"), tmp_path / "some/model")
    assert blockscale("inspect", "some/model")["family"] == "gpt_oss"


@pytest.mark.usefixtures("cache")
def test_a_name_that_is_not_cached():
    assert "`hf download some/other` puts one there" in refusal("inspect", "some/other")
    assert "`hf download some/model --revision v2`" in refusal("inspect", "some/model@v2")
