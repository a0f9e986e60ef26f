"""Making a trained model smaller and faster."""

from .compare import compare
from .distill import distill_
from .fuse import fuse
from .quantize import quantize_
from .sparsify import densify_, sparsify_

__all__ = ["compare", "densify_", "distill_", "fuse", "quantize_", "sparsify_"]
