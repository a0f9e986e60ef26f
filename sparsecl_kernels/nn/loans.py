"""Mends the indices and bits that an average over two state dicts has rounded.

The usual loop, `mine.copy_(decay * mine + (1 - decay) * theirs)`, takes integers through floats, and writes
them straight into the layer. A state dict holds plain tensors, so the write cannot be stopped. It is found
when either dict is dropped, which costs a layer's calls nothing.
"""

import re
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

_EXACT_IN_FLOAT32 = 2**24
_WRAPPERS = re.compile(r"\b(module|_orig_mod)\.")


@dataclass(eq=False)
class _Loan:
    """A buffer that is in a state dict, and its namesake in the latest other one that lived meanwhile."""

    buffer: Tensor
    version: int
    namesake: Tensor | None = None

    def settle(self) -> None:
        written_once = self.buffer._version == self.version + 1
        if written_once and self.namesake is not None and _is_blend(self.buffer, self.namesake):
            self.buffer.copy_(self.namesake)
        self.version = self.buffer._version


_loans: defaultdict[str, list[_Loan]] = defaultdict(list)


def lend(key: str, buffer: Tensor, entry: Tensor) -> None:
    """Watches an integer `buffer` for as long as `entry`, a state dict's view of it, lives."""
    if type(buffer) is not Tensor or buffer.is_meta or buffer.is_inference():
        return
    loans, loan = _loans[_WRAPPERS.sub("", key)], _Loan(buffer, buffer._version)
    for other in loans.copy():
        other.settle()
        if other.buffer is not buffer:
            other.namesake, loan.namesake = buffer, other.buffer
    loan.version = buffer._version
    loans.append(loan)
    weakref.finalize(entry, _close, loans, loan).atexit = False


def _close(loans: list[_Loan], loan: _Loan) -> None:
    for each in loans.copy():
        each.settle()
    loans.remove(loan)


def _is_blend(written: Tensor, source: Tensor) -> bool:
    """Whether it is `source` but for rounding, or holds large words that have all lost their low bits."""
    if (written.shape, written.dtype) != (source.shape, source.dtype):
        return False
    source = source.to(written.device)
    if written.equal(source):
        return False
    rounded = written.float()
    if torch.isclose(rounded, source.float(), rtol=1e-6, atol=1).all():
        return True
    return bool(rounded.abs().max() > _EXACT_IN_FLOAT32) and rounded.to(written.dtype).equal(written)
