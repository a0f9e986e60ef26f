"""The public functions."""

from .ops.convolution import masked_conv2d, sparse_conv2d
from .ops.gates import expected_l0, hard_concrete
from .ops.gaussian import gaussian_sample
from .ops.masked import masked_linear
from .ops.multitask import multitask_linear
from .ops.regrowth import random_absent, topk_gradient
from .ops.selection import k_winners, select_winners, topk_mask
from .ops.sparse import sparse_linear
from .ops.supermask import masked_sums, stacked_linear, supermask, supermask_linear, superpose
from .ops.wide import wide_linear
from .ops.winners import batch_topk_linear, threshold_linear, threshold_winners, topk_linear, winners_linear

__all__ = [
    "batch_topk_linear",
    "expected_l0",
    "gaussian_sample",
    "hard_concrete",
    "k_winners",
    "masked_conv2d",
    "masked_linear",
    "masked_sums",
    "multitask_linear",
    "random_absent",
    "select_winners",
    "sparse_conv2d",
    "sparse_linear",
    "stacked_linear",
    "supermask",
    "supermask_linear",
    "superpose",
    "threshold_linear",
    "threshold_winners",
    "topk_gradient",
    "topk_linear",
    "topk_mask",
    "wide_linear",
    "winners_linear",
]
