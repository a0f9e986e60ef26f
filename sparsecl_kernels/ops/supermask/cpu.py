"""Supermasks on the C++ kernels."""

import math

import torch
from torch import Tensor

from ...runtime.bits import WORD_BITS, word_count
from ...runtime.extension import kernels
from ...runtime.op import new_like
from ..dense.quickest import quickest_product
from ..masked.cpu import apply_mask
from ..products import new_output
from . import costs, rebuilt
from .costs import Kernel
from .rebuilt import score_gradient as score_gradient

_REBUILT_AT_ONCE = 1 << 22


def supermask(weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float) -> Tensor:
    if words is not None:
        return apply_mask(weight, words, False)
    out = new_like(weight)
    kernels().supermask(weight.contiguous(), scores.contiguous(), threshold, out)
    return out


def superpose(weight: Tensor, stack: Tensor, alpha: Tensor) -> Tensor:
    out = new_like(weight)
    kernels().superpose(weight.contiguous(), stack.contiguous(), alpha.contiguous(), out)
    return out


def masked_sums(weight: Tensor, grad: Tensor, stack: Tensor) -> Tensor:
    out = weight.new_empty(stack.shape[0], dtype=torch.float32)
    kernels().masked_sums(weight.contiguous(), grad.contiguous(), stack.contiguous(), out)
    return out


def signed_weight(like: Tensor, words: Tensor, negative: Tensor, count: int, scale: float) -> Tensor:
    out = like.new_empty(count)
    kernels().signed_weight(words.contiguous(), negative.contiguous(), scale, out)
    return out


def signed_linear(x: Tensor, words: Tensor, negative: Tensor, outputs: int, scale: float) -> Tensor:
    if (kernel := _kernel_for(x, outputs, False)) is not Kernel.DENSE:
        return _from_bits(kernel, x, words, negative, outputs, scale, False)
    inputs = x.shape[-1]
    step = max(_REBUILT_AT_ONCE // inputs // WORD_BITS, 4) * WORD_BITS  # each tile starts on a whole word
    tile, words, negative = x.new_empty(min(step, outputs), inputs), words.contiguous(), negative.contiguous()
    if outputs <= step:
        kernels().signed_weight(words, negative, scale, tile)
        return quickest_product(x, tile, None, False)
    out = new_output(x, outputs)
    x, columns = x.reshape(-1, inputs), out.view(-1, outputs)
    for first in range(0, outputs, step):
        rows = tile[: outputs - first]
        span = slice(word_count(first * inputs), word_count((first + step) * inputs))
        kernels().signed_weight(words[span], negative[span], scale, rows)
        columns[:, first : first + step] = quickest_product(x, rows, None, False)
    return out


def signed_transposed(x: Tensor, words: Tensor, negative: Tensor, inputs: int, scale: float) -> Tensor:
    if (kernel := _kernel_for(x, inputs, True)) is Kernel.DENSE:
        return rebuilt.signed_transposed(x, words, negative, inputs, scale)
    return _from_bits(kernel, x, words, negative, inputs, scale, True)


def scored_product(
    x: Tensor, weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float, transposed: bool
) -> Tensor:
    """From bits, where those are faster and all weights turn out to have one magnitude."""
    width, count = weight.shape[transposed], weight.numel()
    if count and (kernel := _kernel_for(x, width, transposed)) is not Kernel.DENSE:
        negative = x.new_empty(word_count(count), dtype=torch.int32)
        kept, ranked = (new_like(negative), scores.contiguous()) if words is None else (words, None)
        scale = kernels().pack_signed(weight.contiguous(), ranked, threshold, kept.contiguous(), negative)
        if math.isfinite(scale):
            return _from_bits(kernel, x, kept, negative, width, scale, transposed)
    return quickest_product(x, supermask(weight, scores, words, threshold), None, transposed)


def _kernel_for(x: Tensor, width: int, transposed: bool) -> Kernel:
    *leading, inputs = x.shape
    if not (x.numel() and width):
        return Kernel.FEW_SAMPLES
    sizes = math.prod(leading), inputs, width, transposed
    return costs.signed_linear.choose(kernels(), torch.get_num_threads(), x.dtype, *sizes)


def _from_bits(
    kernel: Kernel, x: Tensor, words: Tensor, negative: Tensor, width: int, scale: float, transposed: bool
) -> Tensor:
    *leading, inputs = x.shape
    out, extension = x.new_empty(*leading, width), kernels()
    given = (
        x.contiguous(),
        words.contiguous(),
        negative.contiguous(),
        math.prod(leading),
        inputs,
        width,
        scale,
    )
    if kernel is Kernel.MANY_SAMPLES:
        extension.signed_batch(*given, transposed, out)
    elif kernel is Kernel.BLOCKED:
        extension.blocked_signed_product(*given, transposed, out)
    elif transposed:
        extension.signed_transposed(*given, out)
    else:
        extension.signed_linear(*given, out)
    return out


def stacked_linear(x: Tensor, weight: Tensor, stack: Tensor) -> Tensor:
    batch, (outputs, inputs), tasks = x.shape[0], weight.shape, stack.shape[0]
    out = x.new_empty(batch, outputs, tasks)
    tensors = x.contiguous(), weight.contiguous(), stack.contiguous()
    kernels().stacked_linear(*tensors, x.dim() == 2, batch, inputs, outputs, tasks, out)
    return out
