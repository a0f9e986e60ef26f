"""Supermasks on the C++ kernels."""

import math

import torch
from torch import Tensor

from ...runtime.bits import WORD_BITS, word_count
from ...runtime.extension import instruction_set, kernels
from ...runtime.op import new_like
from ..masked.cpu import apply_mask

# Past this batch, rebuilding dense rows for the GEMM may beat the look-up tables.
_LARGEST_TABLED_BATCH = {"avx512": 32, "avx2": 48, "baseline": 2}
# With this many rows to share each table, AVX-512 looks up at least as fast as it multiplies float32.
_ROWS_TO_REPAY_TABLES = 128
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
    *leading, inputs = x.shape
    batch = math.prod(leading)
    x, words, negative = x.contiguous(), words.contiguous(), negative.contiguous()
    out = x.new_empty(*leading, outputs)
    if batch <= 1 or not inputs or _tables_win(batch, outputs, x.dtype):
        kernels().signed_linear(x, words, negative, batch, inputs, outputs, scale, out)
        return out

    step = max(_REBUILT_AT_ONCE // inputs // WORD_BITS, 4) * WORD_BITS  # each tile starts on a whole word
    tile = x.new_empty(min(step, outputs), inputs)
    x, columns = x.view(batch, inputs), out.view(batch, outputs)
    for first in range(0, outputs, step):
        rows = tile[: outputs - first]
        span = slice(word_count(first * inputs), word_count((first + step) * inputs))
        kernels().signed_weight(words[span], negative[span], scale, rows)
        torch.mm(x, rows.t(), out=columns[:, first : first + step])
    return out


def _tables_win(batch: int, outputs: int, dtype: torch.dtype) -> bool:
    isa = instruction_set()
    always = isa == "avx512" and dtype is torch.float32 and outputs >= _ROWS_TO_REPAY_TABLES
    return always or batch <= _LARGEST_TABLED_BATCH[isa]


def stacked_linear(x: Tensor, weight: Tensor, stack: Tensor) -> Tensor:
    batch, (outputs, inputs), tasks = x.shape[0], weight.shape, stack.shape[0]
    out = x.new_empty(batch, outputs, tasks)
    tensors = x.contiguous(), weight.contiguous(), stack.contiguous()
    kernels().stacked_linear(*tensors, x.dim() == 2, batch, inputs, outputs, tasks, out)
    return out
