"""Measuring whole models."""

from importlib import import_module

from wrapt import register_post_import_hook

from .. import functional, nn  # noqa: F401  They define the ops that are counted.
from ..ops import attention  # noqa: F401

# torch's counter imports Triton, which takes too long to do for everyone.
register_post_import_hook(lambda _: import_module(".flops", __name__), "torch.utils.flop_counter")
