"""The int8 products on cuBLAS, which multiplies the dense weight. The rest is the reference's."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.torch_compat import int8_matmul
from . import reference
from .library import library_weight
from .reference import int8_gradient as int8_gradient

_FEWEST_TOKENS = 32  # torch refuses 16 or fewer


def _multiply(
    levels: Tensor, zeros: Tensor, values: Tensor, crow: Tensor | None, col: Tensor | None
) -> Tensor:
    tokens, columns = levels.shape
    integers, row_sums = library_weight(values, crow, col, columns)
    if not integers.numel():
        return row_sums.expand(tokens, -1)
    signed = pad((levels - 128).to(torch.int8), (0, integers.shape[1] - columns, 0, -tokens % _FEWEST_TOKENS))
    sums = int8_matmul(signed.contiguous(), integers.T) if tokens else signed.new_empty(0, len(integers))
    return sums[:tokens, : len(row_sums)] + (128 - zeros).int() * row_sums


int8_linear = partial(reference.int8_linear, multiply=_multiply)
int8_feed_forward = partial(reference.int8_feed_forward, multiply=_multiply)
int8_convolution = partial(reference.int8_convolution, multiply=_multiply)
