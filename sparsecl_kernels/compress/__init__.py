"""Making a trained model smaller and faster."""

from .fuse import fuse
from .quantize import quantize_
from .sparsify import densify_, sparsify_

__all__ = ["densify_", "fuse", "quantize_", "sparsify_"]
