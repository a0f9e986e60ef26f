"""Supermasks in Triton, straight from packed bits."""

from .elementwise import signed_weight, supermask
from .signed import signed_linear
from .stacks import masked_sums, stacked_linear, superpose

__all__ = ["masked_sums", "signed_linear", "signed_weight", "stacked_linear", "supermask", "superpose"]
