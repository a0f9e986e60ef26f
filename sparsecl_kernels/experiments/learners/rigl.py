"""RigL: regrowth where the gradient is largest."""

from ...methods import RigL
from .bases.rewirer import PlainRewirer, Rewirer


class OnKernels(Rewirer):
    method = RigL


class Plain(PlainRewirer):
    by_gradient = True


ON_KERNELS, PLAIN = OnKernels, Plain
