"""Many masks of one shape, at one bit an element."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from ..runtime.bits import pack_bits, unpack_bits, word_count
from ..runtime.checks import check_integer, check_tensor, moved
from .bit_mask import BitMask


class MaskStack:
    """A stack of T bit masks of one `shape`, such as one for each task.

    Build one with `from_bool` or `empty`. Masks can be appended, but never changed. Indexing by an integer
    gives a `BitMask`, and by a list or a slice a smaller stack. `words` is int32 `(T, words)`, and each row
    is laid out like the words of a `BitMask`.

    >>> masks = sk.MaskStack.empty((2, 3))
    >>> masks.append(sk.BitMask.from_bool(torch.ones(2, 3, dtype=torch.bool)))
    >>> len(masks), masks[0].count()
    (1, 6)
    """

    def __init__(self, words: Tensor, shape: Sequence[int]) -> None:
        """Wraps `words` without copying them. `from_bool` and `empty` are the usual ways to make a stack."""
        check_tensor("words", words)
        expected = word_count(math.prod(shape))
        if words.dtype is not torch.int32 or words.dim() != 2 or words.shape[1] != expected:
            raise ValueError(
                f"words must be int32 of shape (masks, {expected}) for masks of shape {tuple(shape)}; "
                f"got {words.dtype} of shape {tuple(words.shape)}"
            )
        self.words = self._room = words
        self.shape = torch.Size(shape)

    @classmethod
    def empty(cls, shape: Sequence[int], device: torch.device | str | None = None) -> "MaskStack":
        """An empty stack, for masks of the given shape."""
        if not isinstance(shape, Sequence):
            raise TypeError(f"shape must be a sequence of integers; got {shape!r}")
        shape = [check_integer("each side of shape", side, 0) for side in shape]
        return cls(torch.empty(0, word_count(math.prod(shape)), dtype=torch.int32, device=device), shape)

    @classmethod
    def from_bool(cls, masks: Tensor) -> "MaskStack":
        """Packs a bool tensor `(T, ...)`."""
        check_tensor("masks", masks)
        if masks.dtype is not torch.bool:
            raise TypeError(f"masks must be a bool tensor; got {masks.dtype}")
        if not masks.dim():
            raise ValueError("masks must have shape (T, ...); got a scalar")
        shape = masks.shape[1:]
        return cls(pack_bits(masks.reshape(len(masks), math.prod(shape))), shape)

    def to_bool(self) -> Tensor:
        """A bool tensor `(T, *shape)`."""
        return unpack_bits(self.words, math.prod(self.shape)).view(len(self), *self.shape)

    def append(self, mask: BitMask) -> None:
        """Copies `mask` onto the end, in amortised constant time."""
        if not isinstance(mask, BitMask):
            raise TypeError(f"mask must be a BitMask; got {type(mask).__name__}")
        if mask.shape != self.shape:
            raise ValueError(f"mask must have the stack's shape {tuple(self.shape)}; got {tuple(mask.shape)}")
        count, words = len(self), moved("mask", mask.words, self.device)
        with torch.inference_mode(False):  # the room outlives the caller's mode
            if count == len(self._room):
                self._room = self.words.new_empty(count + count // 4 + 1, self.words.shape[1])
                self._room[:count] = self.words
            # Through `data`: earlier masks are untouched, so a graph that saved them stays valid.
            self._room.data[count] = words
            self.words = self._room[: count + 1]

    def __len__(self) -> int:
        return self.words.shape[0]

    def __iter__(self) -> Iterator[BitMask]:
        return (BitMask(row, self.shape) for row in self.words)

    @overload
    def __getitem__(self, index: int) -> BitMask: ...
    @overload
    def __getitem__(self, index: Sequence[int] | slice | Tensor) -> "MaskStack": ...
    def __getitem__(self, index: Any) -> "BitMask | MaskStack":
        """One mask, or a stack of those that a list, a slice or a 1-d tensor names."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        elif hasattr(index, "tolist"):
            index = index.tolist()
        if isinstance(index, Sequence):
            return MaskStack(self.words[[self._position(each) for each in index]], self.shape)
        return BitMask(self.words[self._position(index)], self.shape)

    def _position(self, index: int) -> int:
        index = check_integer("index", index, -(2**63))
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a stack of {len(self)} masks")
        return index

    @property
    def device(self) -> torch.device:
        """The device that holds the masks."""
        return self.words.device

    @property
    def nbytes(self) -> int:
        """The masks' size in bytes. After `append`, up to a quarter more is reserved."""
        return self.words.nbytes

    def to(self, device: torch.device | str) -> "MaskStack":
        """The same masks on `device`."""
        return MaskStack(self.words.to(device=device), self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies leave the reserved room behind."""
        return MaskStack, (self.words.clone(), tuple(self.shape))

    def __repr__(self) -> str:
        return f"MaskStack({len(self)} masks, shape={tuple(self.shape)}, device='{self.device}')"
