"""On a GPU, torch's own kernels serve."""

from .reference import fingerprint as fingerprint
