"""The entry point that vLLM calls in each of its processes. `--quantization blockscale` then selects our methods."""

import importlib.metadata
import logging

RELEASE = "0.33"


def register() -> None:
    version = importlib.metadata.version("vllm")
    if not version.startswith(f"{RELEASE}."):
        logging.getLogger(__name__).warning("blockscale's plug-in is for vLLM %s, not %s: left out", RELEASE, version)
        return
    from ._vllm import config  # noqa: F401 (Importing it registers it, once.)
