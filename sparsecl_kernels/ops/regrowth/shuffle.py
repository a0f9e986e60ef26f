"""A keyed permutation of `range(count)`, whose first k images are a draw without repeats.

It is a Feistel network over the two halves of a number's bits. An image that is not below `count` goes
through again until it is, which is known as cycle walking (Black and Rogaway, 2002). Each draw then depends
on the keys and its own position alone, and nothing is sorted.
"""

import torch
from torch import Tensor

ROUNDS = 12
_FEWEST_BITS = 8  # narrower halves mix too slowly
_WORD = 0xFFFFFFFF


def draw_keys(device: torch.device) -> Tensor:
    """A 32-bit word for each round."""
    return torch.randint(_WORD + 1, (ROUNDS,), device=device)


def half_widths(count: int) -> tuple[int, int]:
    """The bits of the low half and of the high half."""
    bits = max((count - 1).bit_length(), _FEWEST_BITS)
    return bits // 2, bits - bits // 2


def shuffled(keys: Tensor, count: int, k: int) -> Tensor:
    """The images of `range(k)`."""
    low_bits, high_bits = half_widths(count)
    walking = torch.arange(k, device=keys.device)
    images = walking.clone()
    while len(walking):
        high, low = images[walking] >> low_bits, images[walking] & (1 << low_bits) - 1
        for first, second in (keys & _WORD).reshape(-1, 2):
            low ^= _mixed(high ^ first) & (1 << low_bits) - 1
            high ^= _mixed(low ^ second) & (1 << high_bits) - 1
        images[walking] = high << low_bits | low
        walking = walking[images[walking] >= count]
    return images


def _mixed(words: Tensor) -> Tensor:
    """A 32-bit hash, with constants from Chris Wellons's Hash Prospector."""
    words = (words ^ words >> 16) * 0x21F0AAAD & _WORD
    words = (words ^ words >> 15) * 0x735A2D97 & _WORD
    return words ^ words >> 15
