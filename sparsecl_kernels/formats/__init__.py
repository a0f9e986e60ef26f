"""Containers over plain tensors."""

from .bit_mask import BitMask
from .int8_weight import Int8Weight
from .mask_stack import MaskStack
from .pattern import Pattern
from .ragged_winners import RaggedWinners
from .winners import Winners

__all__ = ["BitMask", "Int8Weight", "MaskStack", "Pattern", "RaggedWinners", "Winners"]
