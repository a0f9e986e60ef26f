"""A mask at one bit an element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.bits import count_bits, pack_bits, unpack_bits, word_count
from ..runtime.checks import check_tensor, moved


class BitMask:
    """An immutable boolean mask of any shape, stored at one bit per element. True means kept.

    Build one with `from_bool`. `words` is an int32 tensor that holds the elements in row-major order, lowest
    bit first, and its unused bits are zero.

    >>> mask = sk.BitMask.from_bool(torch.tensor([[True, False], [True, True]]))
    >>> mask.count(), mask.shape
    (3, torch.Size([2, 2]))
    """

    def __init__(self, words: Tensor, shape: Sequence[int]) -> None:
        """Wraps `words` without copying them. `from_bool` is the usual way to make a mask."""
        check_tensor("words", words)
        expected = word_count(math.prod(shape))
        if words.dtype is not torch.int32 or words.shape != (expected,):
            raise ValueError(
                f"words must be int32 of shape ({expected},) for a mask of shape {tuple(shape)}; "
                f"got {words.dtype} of shape {tuple(words.shape)}"
            )
        self.words = words
        self.shape = torch.Size(shape)

    @classmethod
    def from_bool(cls, mask: Tensor) -> "BitMask":
        """Packs a bool tensor of any shape."""
        check_tensor("mask", mask)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be a bool tensor; got {mask.dtype}")
        return cls(pack_bits(mask.reshape(-1)), mask.shape)

    def to_bool(self) -> Tensor:
        """A bool tensor of the mask's `shape`."""
        return unpack_bits(self.words, math.prod(self.shape)).view(self.shape)

    def count(self) -> int:
        """The number of kept elements."""
        return int(count_bits(self.words).sum())

    @property
    def device(self) -> torch.device:
        """The device that holds the mask."""
        return self.words.device

    @property
    def nbytes(self) -> int:
        """The mask's size in bytes."""
        return self.words.nbytes

    def to(self, device: torch.device | str) -> "BitMask":
        """The same mask on `device`."""
        return BitMask(moved("mask", self.words, device), self.shape)

    def __repr__(self) -> str:
        return f"BitMask(shape={tuple(self.shape)}, device='{self.device}')"
