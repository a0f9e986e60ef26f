"""On a GPU, these steps run on torch's kernels."""

from .reference import add_and_norm as add_and_norm
from .reference import int8_embedding as int8_embedding
