"""Sparse evolutionary training: regrowth at random."""

from ...methods import SET
from .bases.rewirer import PlainRewirer, Rewirer


class OnKernels(Rewirer):
    method = SET


class Plain(PlainRewirer):
    by_gradient = False


ON_KERNELS, PLAIN = OnKernels, Plain
