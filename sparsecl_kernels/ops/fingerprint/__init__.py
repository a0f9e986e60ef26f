"""A hash of integer tensors, spelled in floats so that it shows when two of them have been averaged.

Each bit of the hash is a pair, `(1, 0)` or `(0, 1)`. Any weighted sum of zeros is exactly zero, in any dtype,
so an average of equal fingerprints keeps its zeros, and the least share of another one fills some of them.
"""

import torch
from torch import Tensor

from ...runtime.op import Op

BITS = 32
BLANKS = 8  # zeros in every fingerprint. They measure noise that was added to all of a model's floats
_ABOVE_NOISE = 16
SIZE = 2 * BITS + BLANKS
CANARY = 2**62 + 1  # saved beside integers: it survives an exact copy, but no trip through floats and no sum


def is_only(mixture: Tensor, own: Tensor) -> Tensor:
    """A bool scalar: whether `mixture`, `(..., SIZE)`, holds nothing of any fingerprint but `own`."""
    sizes = mixture.abs()
    return (sizes * (1 - own)).amax() <= _ABOVE_NOISE * sizes[..., -BLANKS:].amax()


# An op, so that a compiler neither rewrites its overflowing products nor spends time on them.
fingerprint_of = Op(
    __name__,
    "fingerprint(Tensor[] tensors) -> Tensor",
    lambda tensors: tensors[0].new_empty(SIZE, dtype=torch.float32),
)
