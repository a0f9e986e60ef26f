"""Convolutions on the CPU: the reference, until the C++ kernels replace it."""

from .reference import *  # noqa: F403
