"""The fingerprint in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import BITS, BLANKS

_ELEMENTS_AT_ONCE = 1 << 20
_GOLDEN, _MIX = -0x61C88647, 0x2C1B3C6D  # odd, so multiplying by them loses nothing


def words_of(tensor: Tensor) -> Tensor:
    """Flat, and no wider than int32."""
    flat = tensor.reshape(-1).contiguous()
    return flat.view(torch.int32) if flat.itemsize == 8 else flat


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """A sum of each word mixed with its position, which is the same on every device."""
    total = tensors[0].new_zeros((), dtype=torch.int32)
    for tensor in tensors:
        for part in words_of(tensor).split(_ELEMENTS_AT_ONCE):
            mixed = torch.arange(1, len(part) + 1, dtype=torch.int32, device=part.device).mul_(_GOLDEN)
            mixed ^= part
            for _ in range(2):
                mixed.bitwise_xor_(mixed >> 15).mul_(_MIX)
            total = mixed.sum(dtype=torch.int32).add_(total.mul_(_MIX))
    bits = (total >> torch.arange(BITS, dtype=torch.int32, device=total.device) & 1).float()
    return torch.cat([bits, 1 - bits, bits.new_zeros(BLANKS)])
