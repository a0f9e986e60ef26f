"""Sums over a stack of masks. Each bit costs one test and one addition, and no float mask is built.

A thread's running sums are a tuple of flat tiles. As one 2-D tile they would be dealt out among the threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.bits import word_count
from ....runtime.gpu.launch import ceil_div, kernel, splits_for
from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Source,
    Tile,
    load_float,
    load_windows,
    low_bits,
    program,
    span,
    unpack_words,
)
from ....runtime.gpu.proven import may_run
from ....runtime.gpu.sums import finish_sums, partial_sums
from ....runtime.op import contiguous, new_like

_WARP = 32
_FILLS_A_GPU = 1 << 17  # elements


@triton.jit
def _add_if(total: Tile, word: Tile, BIT: tl.constexpr, term: Tile) -> Tile:
    return tl.where((word >> BIT) & 1 != 0, total + term, total)


@triton.jit
def add_under(total: Tile, word: Tile, terms: Source) -> Tile:
    for bit in tl.static_range(32):
        total = _add_if(total, word, bit, terms[bit])
    return total


@triton.jit
def _store_scaled(out: Pointer, weight: Pointer, mix: Tile, at: Tile, count: Scalar) -> None:
    tl.store(out + at, tl.where(mix == 0, 0.0, load_float(weight + at, at < count) * mix), at < count)


@kernel("tasks")
def _superpose(
    out: Pointer,
    weight: Pointer,
    stack: Pointer,
    alpha: Pointer,
    count: Scalar,
    tasks: Scalar,
    BITS: tl.constexpr,
    TASKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A thread sums `BITS` neighbouring elements over every task."""
    first = span(program(), LANES) * BITS
    words, shift = stack + first // 32, (first % 32).to(tl.int32)
    mixed = (tl.zeros((LANES,), tl.float32),) * BITS
    for done in range(0, tasks, TASKS):
        masks, shares = (), ()
        for task in tl.static_range(TASKS):
            masks += (tl.load(words, first < tl.where(done + task < tasks, count, 0), 0) >> shift,)
            shares += (tl.load(alpha + done + task, done + task < tasks, 0.0),)
            words += tl.cdiv(count, 32)
        for task in tl.static_range(TASKS):
            added = ()
            for bit in tl.static_range(BITS):
                added += (_add_if(mixed[bit], masks[task], bit, shares[task]),)
            mixed = added
    for bit in tl.static_range(BITS):
        _store_scaled(out, weight, mixed[bit], first + bit, count)


@kernel("tasks")
def _superpose_across(
    out: Pointer,
    weight: Pointer,
    stack: Pointer,
    alpha: Pointer,
    count: Scalar,
    tasks: Scalar,
    TASKS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """For too few elements to fill a GPU: threads share out the tasks as well."""
    word, words = span(program(), WORDS)[None, :], tl.cdiv(count, 32)
    mixes = tl.zeros((TASKS, 32 * WORDS), tl.float32)
    for done in range(0, tasks, TASKS):
        task = done + tl.arange(0, TASKS)[:, None]
        masks = tl.load(stack + task.to(tl.int64) * words + word, (task < tasks) & (word < words), 0)
        mixes += tl.where(unpack_words(masks) != 0, tl.load(alpha + task, task < tasks, 0.0), 0.0)
    _store_scaled(out, weight, tl.sum(mixes, 0), span(program(), 32 * WORDS), count)


@kernel()
def _terms_by_bit(terms: Pointer, weight: Pointer, grad: Pointer, count: Scalar, WORDS: tl.constexpr) -> None:
    """`weight * grad` as `(32, words)`, so that threads with neighbouring words read neighbouring terms."""
    word, bit, words = span(program(), WORDS)[:, None], tl.arange(0, 32)[None, :], tl.cdiv(count, 32)
    at = word * 32 + bit
    product = load_float(weight + at, at < count)
    if grad is not None:
        product *= load_float(grad + at, at < count)
    tl.store(terms + bit.to(tl.int64) * words + word, product, word < words)


@triton.jit
def load_terms(terms: Pointer, word: Tile, words: Scalar) -> Source:
    by_bit = ()
    for bit in tl.static_range(32):
        by_bit += (tl.load(terms + bit * tl.cast(words, tl.int64) + word, word < words, 0.0),)
    return by_bit


@kernel("tasks", "words", "steps")
def _masked_sums(
    sums: Pointer,
    terms: Pointer,
    stack: Pointer,
    tasks: Scalar,
    words: Scalar,
    steps: Scalar,
    TASKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A thread reads a word's 32 terms once for `TASKS` masks."""
    first_task, split = program() % tl.cdiv(tasks, TASKS) * TASKS, program() // tl.cdiv(tasks, TASKS)
    totals = (tl.zeros((LANES,), tl.float32),) * TASKS
    for step in range(split * steps, tl.minimum(split * steps + steps, tl.cdiv(words, LANES))):
        word = span(step, LANES)
        masks, added = (), ()
        for task in tl.static_range(TASKS):
            masks += (
                tl.load(stack + tl.minimum(first_task + task, tasks - 1) * words + word, word < words, 0),
            )
        by_bit = load_terms(terms, word, words)
        for task in tl.static_range(TASKS):
            added += (add_under(totals[task], masks[task], by_bit),)
        totals = added
    for task in tl.static_range(TASKS):
        tl.store(sums + split * tasks + first_task + task, tl.sum(totals[task]), first_task + task < tasks)


@kernel("tasks", "outputs")
def _stacked_linear(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    stack: Pointer,
    inputs: Scalar,
    outputs: Scalar,
    tasks: Scalar,
    BY_TASK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A thread takes one output of one sample under one mask."""
    tiles = tl.cdiv(tasks, LANES)
    output, task = program() % outputs, span(program() // outputs % tiles, LANES)
    sample, count = program() // outputs // tiles, outputs.to(tl.int64) * inputs
    masks = stack + tl.minimum(task, tasks - 1) * tl.cdiv(count, 32)
    total = tl.zeros((LANES,), tl.float32)
    for first in range(0, inputs, 32):
        word = load_windows(masks, output * inputs + first + task * 0, count) & low_bits(inputs - first)
        for bit in tl.static_range(32):
            feature = tl.minimum(first + bit, inputs - 1)
            at = sample * inputs + feature
            value = (
                load_float(x + at * tasks + task, task < tasks) if BY_TASK else tl.load(x + at).to(tl.float32)
            )
            total = _add_if(
                total, word, bit, value * tl.load(weight + output * inputs + feature).to(tl.float32)
            )
    tl.store(out + (sample * outputs + output) * tasks + task, total, task < tasks)


def terms_by_bit(weight: Tensor, grad: Tensor | None) -> Tensor:
    count = weight.numel()
    terms = weight.new_empty(32, word_count(count), dtype=torch.float32)
    _terms_by_bit(ceil_div(count, 32 * 64), terms, weight.contiguous(), contiguous(grad), count, WORDS=64)
    return terms


def superpose(weight: Tensor, stack: Tensor, alpha: Tensor) -> Tensor:
    out, count = new_like(weight), weight.numel()
    tensors = out, weight.contiguous(), stack.contiguous(), alpha.contiguous()
    if len(stack) > 64 and count < _FILLS_A_GPU and may_run(_superpose_across.name):
        _superpose_across(ceil_div(count, 64), *tensors, count, len(stack), TASKS=128, WORDS=2, num_warps=8)
        return out
    bits, lanes = 16 if len(stack) > 16 else 4, 4 * _WARP  # with few tasks, the output's traffic is the work
    _superpose(ceil_div(count, bits * lanes), *tensors, count, len(stack), BITS=bits, TASKS=bits, LANES=lanes)
    return out


def masked_sums(weight: Tensor, grad: Tensor, stack: Tensor) -> Tensor:
    tasks, words = stack.shape
    out = weight.new_empty(tasks, dtype=torch.float32)
    if not tasks or not words:
        return out.zero_()
    terms = terms_by_bit(weight, grad)
    together = 16 if tasks > 8 else 4
    groups = ceil_div(tasks, together)
    splits, steps = splits_for(groups, ceil_div(words, _WARP), programs=8192, most=256)
    sums = partial_sums(out, splits)
    settings = {"TASKS": together, "LANES": _WARP, "num_warps": 1}
    _masked_sums(groups * splits, sums, terms, stack.contiguous(), tasks, words, steps, **settings)
    return finish_sums(out, sums)


def stacked_linear(x: Tensor, weight: Tensor, stack: Tensor) -> Tensor:
    (outputs, inputs), tasks = weight.shape, len(stack)
    out = x.new_empty(len(x), outputs, tasks)
    tensors = out, x.contiguous(), weight.contiguous(), stack.contiguous()
    programs = len(x) * outputs * ceil_div(tasks, 2 * _WARP)
    _stacked_linear(
        programs, *tensors, inputs, outputs, tasks, BY_TASK=x.dim() == 3, LANES=2 * _WARP, num_warps=2
    )
    return out
