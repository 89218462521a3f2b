"""What makes a loaded model fast around its packed layers. docs/internals/generate.md has the design."""

from typing import Any

from .attention import fuse_sinks
from .norms import fuse_norms


def speed_up(model: Any, keeps_attention: bool = False) -> None:
    fuse_norms(model)
    if not keeps_attention:
        fuse_sinks(model)
