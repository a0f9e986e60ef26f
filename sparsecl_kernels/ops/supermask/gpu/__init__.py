"""Supermasks in Triton, straight from packed bits."""

from ..rebuilt import score_gradient, scored_product, signed_transposed
from .elementwise import signed_weight, supermask
from .signed import signed_linear
from .stacks import masked_sums, stacked_linear, superpose

__all__ = [
    "masked_sums",
    "score_gradient",
    "scored_product",
    "signed_linear",
    "signed_transposed",
    "signed_weight",
    "stacked_linear",
    "supermask",
    "superpose",
]
