"""On a GPU, cuDNN runs a weight that Triton rebuilds: unstructured kernels cannot match its tensor cores."""

from .reference import (
    masked_convolution,
    masked_convolution_backward,
    sparse_convolution,
    sparse_convolution_backward,
)

__all__ = [
    "masked_convolution",
    "masked_convolution_backward",
    "sparse_convolution",
    "sparse_convolution_backward",
]
