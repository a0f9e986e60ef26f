"""Containers over plain tensors."""

# ruff: noqa
from .bit_mask import BitMask
from .mask_stack import *
from .pattern import *
from .winners import *
