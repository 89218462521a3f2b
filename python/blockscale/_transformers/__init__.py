"""Whole models. Only this package imports transformers."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("this needs transformers: pip install 'blockscale[transformers]'") from error

from .fast import attention, generation

attention.register()
generation.install()
