"""The entry point that vLLM calls in each of its processes. `--quantization blockscale` then selects our methods."""

import logging


def register() -> None:
    """A vLLM that lacks what the plug-in imports must still run without it."""
    try:
        from ._vllm import config  # noqa: F401 (Importing it registers it, once.)
    except ImportError as error:
        logging.getLogger(__name__).warning("blockscale's plug-in is left out, since this vLLM lacks a part: %s", error)
