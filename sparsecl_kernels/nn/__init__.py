"""The layers."""

from .bayesian import BayesianConv2d, BayesianLinear
from .convolution import MaskedConv2d, SparseConv2d
from .convolution_1d import MaskedConv1d, SparseConv1d
from .dendritic import DendriticLinear
from .k_winners import KWinners, KWinners2d, update_boost_strength
from .l0 import L0Conv2d, L0Linear
from .masked import MaskedLinear
from .sharded import ShardedWideLinear
from .sparse import SparseLinear
from .supermask import SupermaskConv2d, SupermaskLinear
from .wide import WideLinear
from .winners import BatchTopKLinear, JumpReLULinear, TopKLinear, WinnersLinear

__all__ = [
    "BatchTopKLinear",
    "BayesianConv2d",
    "BayesianLinear",
    "DendriticLinear",
    "JumpReLULinear",
    "KWinners",
    "KWinners2d",
    "L0Conv2d",
    "L0Linear",
    "MaskedConv1d",
    "MaskedConv2d",
    "MaskedLinear",
    "ShardedWideLinear",
    "SparseConv1d",
    "SparseConv2d",
    "SparseLinear",
    "SupermaskConv2d",
    "SupermaskLinear",
    "TopKLinear",
    "WideLinear",
    "WinnersLinear",
    "update_boost_strength",
]
