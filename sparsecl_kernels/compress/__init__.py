"""Making a trained model smaller and faster."""

from .sparsify import densify_, sparsify_

__all__ = ["densify_", "sparsify_"]
