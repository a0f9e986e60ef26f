"""The ops that a sweep draws cases for, in turn."""

from collections.abc import Callable

from ..draw import Draw, Drawn
from . import layers, masks, products, selection

# By the name that starts a case's label: the family, and the function that draws the case.
OPS: dict[str, tuple[str, Callable[[Draw], Drawn]]] = {
    "sparse_linear": ("sparse", products.sparse),
    "sparse_tenth": ("sparse", products.sparse_at_a_tenth),
    "sparse_256": ("sparse", products.sparse_at_batch_256),
    "masked_linear": ("masked", products.masked),
    "conv2d": ("convolution", products.convolution),
    "k_winners": ("selection", selection.k_winners),
    "select_winners": ("selection", selection.select_winners),
    "topk_mask": ("selection", selection.topk_mask),
    "topk_linear": ("winners", selection.topk_linear),
    "winners_linear": ("winners", selection.winners_linear),
    "threshold_winners": ("winners", selection.threshold_winners),
    "hard_concrete": ("gates", masks.gates),
    "learned_mask": ("supermask", masks.supermask),
    "frozen_mask": ("supermask", masks.frozen_supermask),
    "superpose": ("supermask", masks.superpose),
    "multitask_linear": ("supermask", masks.multitask),
    "topk_gradient": ("regrowth", masks.topk_gradient),
    "wide_linear": ("wide", selection.wide_linear),
    "gaussian_sample": ("bayesian", layers.bayesian),
    "dendrites": ("dendritic", layers.dendritic),
}
