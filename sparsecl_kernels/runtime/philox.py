"""Counter-based noise: Philox4x32-10, and which of its words each element gets.

Elements come in groups of 256. Element `256 * g + 64 * w + i` takes word `w` of counter `64 * g + i`, so the
four words of a vector of counters are four contiguous vectors of elements on any back end. Saved seeds depend
on this mapping: it is a file format.
"""

import math

import torch
from torch import Tensor

from .checks import check_integer

RUN = 64
GROUP = 4 * RUN
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device | str) -> Tensor:
    """A seed from torch's generator. As a tensor, it is drawn afresh on each replay of a CUDA graph."""
    return torch.randint(2**63 - 1, (), device=device)


def checked_seed(seed: int) -> int:
    return check_integer("seed", seed, 0, 2**63 - 1)


def seed_for(like: Tensor, seed: int | None) -> Tensor:
    """The caller's `seed` on the device of `like`, or a fresh one."""
    if seed is None:
        return draw_seed(like.device)
    return like.new_full((), checked_seed(seed), dtype=torch.int64)


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Four words from four words, each held in int64. Only the low 64 bits of a product matter."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = (second >> 32 ^ c1 ^ key0) & _WORD, (first >> 32 ^ c3 ^ key1) & _WORD
        c1, c3 = second & _WORD, first & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def random_words(seed: Tensor, count: int) -> Tensor:
    """The 32-bit words of the first `count` elements, as int64."""
    counter = torch.arange(-(-count // GROUP) * RUN, device=seed.device).view(-1, RUN)
    zero = torch.zeros_like(counter)
    return torch.stack(philox([counter & _WORD, counter >> 32, zero, zero], seed), dim=1).flatten()[:count]


def uniform(seed: Tensor, count: int) -> Tensor:
    """float32 values strictly between 0 and 1."""
    return ((random_words(seed, count) >> 9).float() + 0.5) * 2**-23


def normal(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """By Box-Muller: words 0 and 2 of a counter give a radius each, and words 1 and 3 its angle."""
    first, second = uniform(seed, -(-count // GROUP) * GROUP).to(dtype).view(-1, 2, RUN).unbind(1)
    radius, angle = (-2 * first.log()).sqrt(), 2 * math.pi * (second - 0.5)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).flatten()[:count]
