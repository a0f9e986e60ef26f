"""Fast CPU and GPU kernels for sparse and continual learning in PyTorch."""

from . import functional, methods, nn
from .formats import BitMask, MaskStack, Pattern, Winners
from .models import densify_, load, profile, save, sparsify_
from .nn.bayesian import with_divergence
from .nn.l0 import l0_penalty
from .runtime.backend import use_backend

__all__ = [
    "BitMask",
    "MaskStack",
    "Pattern",
    "Winners",
    "densify_",
    "functional",
    "l0_penalty",
    "load",
    "methods",
    "nn",
    "profile",
    "save",
    "sparsify_",
    "use_backend",
    "with_divergence",
]
