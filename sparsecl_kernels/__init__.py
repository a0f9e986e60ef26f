"""Fast CPU and GPU kernels for sparse and continual learning in PyTorch."""

from . import functional, methods, nn
from .compress import compare, densify_, distill_, fuse, quantize_, sparsify_
from .experiments import load_run
from .formats import BitMask, MaskStack, Pattern, RaggedWinners, Winners
from .io import load, save
from .nn.bayesian import with_divergence
from .nn.l0 import l0_penalty
from .ops.routing import trace_routes
from .profiling.profile import profile
from .runtime.backend import use_backend

__all__ = [
    "BitMask",
    "MaskStack",
    "Pattern",
    "RaggedWinners",
    "Winners",
    "compare",
    "densify_",
    "distill_",
    "functional",
    "fuse",
    "l0_penalty",
    "load",
    "load_run",
    "methods",
    "nn",
    "profile",
    "quantize_",
    "save",
    "sparsify_",
    "trace_routes",
    "use_backend",
    "with_divergence",
]
