"""The public functions."""

# ruff: noqa
from .ops.convolution import *
from .ops.gates import expected_l0, hard_concrete
from .ops.masked import *
from .ops.selection import *
from .ops.sparse import *
from .ops.supermask import *
from .ops.wide import *
from .ops.winners import *
