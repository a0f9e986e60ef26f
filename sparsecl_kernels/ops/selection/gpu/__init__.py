"""Exact selection in Triton."""

from torch import Tensor

from ....runtime.op import new_like, without_repeats
from .. import new_k_winners
from . import lists
from .counts import count_positive
from .layout import segments_of
from .lists import select_winners
from .masks import topk_mask
from .segments import apply_bits, select

__all__ = ["k_winners", "keep_winners", "select_winners", "topk_mask"]


def k_winners(
    x: Tensor, boost: Tensor | None, k: int, start: int, stop: int, relu: bool, count: bool
) -> tuple[Tensor, Tensor, Tensor]:
    out, bits, counts = new_k_winners(x, start, stop, count)
    source = segments_of(x, boost, start, stop)
    if lists.has_few_winners(source, k, 16385):  # a shorter row is read and written in one go
        lists.through_block_maxima(source, k, out, bits, relu)
    else:
        select(source, k, bits, out, relu, False)
    if count:
        count_positive(counts, out, start)
    return out, bits, counts


def keep_winners(x: Tensor, bits: Tensor, start: int, stop: int) -> Tensor:
    out = new_like(x)
    apply_bits(
        segments_of(out, None, start, stop)._replace(x=without_repeats(x)), bits.contiguous(), out, False
    )
    return out
