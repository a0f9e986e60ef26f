"""A masked convolution as a careful user writes it."""

from torch import Tensor, nn


def masked_conv2d(x: Tensor, layer: nn.Conv2d, mask: Tensor) -> Tensor:
    """`mask` is a float tensor of the weight's shape."""
    return layer._conv_forward(x, layer.weight * mask, layer.bias)
