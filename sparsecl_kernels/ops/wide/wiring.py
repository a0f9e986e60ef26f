"""Where a wide layer's synapses land, and their seeded signs.

Saved layers depend on this hash: it is a file format. All of it is arithmetic on unsigned 32-bit words.

    key0 = mix(seed's low word ^ GOLDEN)        key1 = mix(seed's high word ^ key0)
    first = mix(unit ^ key0)                    second = mix(first ^ key1)
    word = (first ^ mix(stripe ^ key1)) * FACTOR_A
    word = (word ^ word >> 16 ^ second) * FACTOR_B

The synapse is negative if the word's top bit is set. Its offset in its stripe is the high word of
`(word << 1) * (the stripe's size)`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

GOLDEN, FACTOR_A, FACTOR_B = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35
LARGEST_WIDTH = 2**31 - 1
_WORD = 0xFFFFFFFF


class Wiring(NamedTuple):
    """A layer's sizes, and which of its `fan_out` stripes are at hand: all of them, but in a shard.

    Weights and masks are `(in_features, stripes)`, and outputs count from the start of `first_stripe`.
    """

    in_features: int
    out_features: int
    fan_out: int
    first_stripe: int
    stripes: int

    def start(self, stripe: Any) -> Any:
        """The whole layer's first output in a stripe, or in each of a tensor of them."""
        return stripe * self.out_features // self.fan_out

    @property
    def width(self) -> int:
        """The number of outputs at hand."""
        return self.start(self.first_stripe + self.stripes) - self.start(self.first_stripe)

    @property
    def scale(self) -> float:
        """The magnitude of a seeded weight."""
        return self.fan_out**-0.5


def mix(word: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on words held in int64."""
    word = (word ^ word >> 16) * FACTOR_A & _WORD
    word = (word ^ word >> 13) * FACTOR_B & _WORD
    return word ^ word >> 16


def synapses(units: Tensor, seed: Tensor, wiring: Wiring) -> tuple[Tensor, Tensor]:
    """The output that each synapse of `units` reaches, and whether it is negative: `(..., stripes)`."""
    key0 = mix(seed & _WORD ^ GOLDEN)
    key1 = mix(seed >> 32 & _WORD ^ key0)
    stripe = wiring.first_stripe + torch.arange(wiring.stripes, device=units.device)
    first = mix(units[..., None] ^ key0)
    word = (first ^ mix(stripe ^ key1)) * FACTOR_A & _WORD
    word = (word ^ word >> 16 ^ mix(first ^ key1)) * FACTOR_B & _WORD
    start = wiring.start(stripe)
    offset = (word << 1 & _WORD) * (wiring.start(stripe + 1) - start) >> 32
    return start - wiring.start(wiring.first_stripe) + offset, word >> 31 != 0
