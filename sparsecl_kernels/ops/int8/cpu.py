"""The int8 products."""

from .reference import int8_convolution as int8_convolution
from .reference import int8_feed_forward as int8_feed_forward
from .reference import int8_gradient as int8_gradient
from .reference import int8_linear as int8_linear
