"""The layers."""

# ruff: noqa
from .convolution import *
from .k_winners import *
from .l0 import *
from .masked import *
from .sharded import *
from .sparse import *
from .supermask import *
from .wide import *
from .winners import *
