"""Selection on the C++ kernels."""

from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like
from . import new_k_winners, new_masks, new_selection
from .reference import segment_shape


def k_winners(
    x: Tensor, boost: Tensor | None, k: int, start: int, stop: int, relu: bool, count: bool
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = new_k_winners(x, start, stop, count)
    kernels().k_winners(x.contiguous(), contiguous(boost), k, *segment_shape(x, start, stop), relu, *outputs)
    return outputs


def keep_winners(x: Tensor, bits: Tensor, start: int, stop: int) -> Tensor:
    out = new_like(x)
    kernels().keep_winners(x.contiguous(), bits.contiguous(), *segment_shape(x, start, stop), out)
    return out


def select_winners(x: Tensor, boost: Tensor | None, k: int, relu: bool) -> tuple[Tensor, Tensor]:
    outputs = new_selection(x, k)
    kernels().select_winners(x.contiguous(), contiguous(boost), k, x.shape[-1], relu, *outputs)
    return outputs


def topk_mask(scores: list[Tensor], k: int, magnitude: bool) -> list[Tensor]:
    masks = new_masks(scores)
    kernels().topk_mask([each.contiguous() for each in scores], k, magnitude, masks)
    return masks
