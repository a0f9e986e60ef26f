"""Saving and loading models."""

from importlib import import_module

from wrapt import register_post_import_hook

from .checkpoint import load, save

# transformers finds no plug-ins by itself, and takes seconds to import.
register_post_import_hook(lambda _: import_module(".pretrained", __name__), "transformers.quantizers.auto")

__all__ = ["load", "save"]
