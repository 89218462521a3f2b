"""Whole models. Only this package imports transformers."""

try:
    import transformers
except ModuleNotFoundError as error:
    raise ImportError("this needs transformers: pip install 'blockscale[transformers]'") from error

from .._peft import wrap
from .fast import attention, generation

attention.register()
generation.install()
wrap(transformers.PreTrainedModel, "add_adapter", "load_adapter")
wrap(transformers.PreTrainedModel, "load_adapter", "load_adapter")
