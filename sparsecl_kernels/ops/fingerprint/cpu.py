"""The fingerprint in C++, since a masked layer may get a new mask at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.extension import kernels
from . import SIZE
from .reference import words_of


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    out = tensors[0].new_empty(SIZE, dtype=torch.float32)
    kernels().fingerprint(list(map(words_of, tensors)), out)
    return out
