"""Containers over plain tensors."""

from .bit_mask import BitMask
from .mask_stack import MaskStack
from .pattern import Pattern
from .winners import Winners

__all__ = ["BitMask", "MaskStack", "Pattern", "Winners"]
