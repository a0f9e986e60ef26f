"""Tools for whole models."""

from .checkpoint import load, save
from .profiling import profile
from .sparsify import densify_, sparsify_

__all__ = ["densify_", "load", "profile", "save", "sparsify_"]
