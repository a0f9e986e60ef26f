"""Fast CPU and GPU kernels for sparse and continual learning in PyTorch."""

# ruff: noqa
from . import functional, methods, nn
from .formats import *
from .models import *
from .nn.l0 import *
from .runtime.backend import use_backend
