"""Masked products in Triton. A small batch masks the weight as it is read; a large one goes to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.launch import ceil_div, dot_precision, kernel, splits_for
from ...runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Tile,
    dot,
    keep,
    left_in,
    load_flags,
    load_float,
    load_windows,
    program,
    span,
    unpack_words,
)
from ...runtime.gpu.sums import finish_sums, partial_sums
from ...runtime.op import contiguous, new_like
from ..products import as_matrix, dense_outer, dense_product, new_output

_TILE = 2048


@kernel()
def _apply(out: Pointer, dense: Pointer, words: Pointer, count: Scalar, TILE: tl.constexpr) -> None:
    offsets = tl.arange(0, TILE)[None, :]
    at, inside = program() * TILE + offsets, offsets < left_in(count, program(), TILE)
    tl.store(
        out + at, keep(load_float(dense + at, inside), load_flags(words, program(), count, TILE)), inside
    )


@triton.jit
def _masked_tile(
    weight: Pointer,
    words: Pointer,
    row: Tile,
    tile: Scalar,
    rows: Scalar,
    columns: Scalar,
    COLUMNS: tl.constexpr,
) -> Tile:
    offsets, first = tl.arange(0, COLUMNS)[None, :], row[:, None] * columns + tile * COLUMNS
    values = tl.load(
        weight + first + offsets, (row < rows)[:, None] & (offsets < left_in(columns, tile, COLUMNS)), 0.0
    )
    windows = load_windows(
        words, first + 32 * tl.arange(0, COLUMNS // 32)[None, :], tl.cast(rows, tl.int64) * columns
    )
    return tl.where(unpack_words(windows) != 0, values, tl.zeros_like(values))


@kernel("batch")
def _masked_product(
    sums: Pointer,
    x: Pointer,
    weight: Pointer,
    words: Pointer,
    bias: Pointer,
    batch: Scalar,
    inputs: Scalar,
    outputs: Scalar,
    steps: Scalar,
    TRANSPOSED: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fills one split of `sums` `(splits, batch, outputs)` from `steps` tiles of the inputs."""
    tile, split = program() % tl.cdiv(outputs, OUTPUTS), program() // tl.cdiv(outputs, OUTPUTS)
    output, sample = span(tile, OUTPUTS), tl.arange(0, SAMPLES).to(tl.int64)
    total = tl.zeros((OUTPUTS, INPUTS if SAMPLES == 1 else SAMPLES), tl.float32)
    for step in range(split * steps, tl.minimum(split * steps + steps, tl.cdiv(inputs, INPUTS))):
        feature = span(step, INPUTS)
        if TRANSPOSED:
            kept = tl.trans(_masked_tile(weight, words, feature, tile, inputs, outputs, OUTPUTS))
        else:
            kept = _masked_tile(weight, words, output, step, outputs, inputs, INPUTS)
        if SAMPLES == 1:
            total += kept.to(tl.float32) * load_float(x + feature[None, :], feature[None, :] < inputs)
        else:
            inside = (feature < inputs)[:, None] & (sample < batch)[None, :]
            total = dot(
                kept, tl.load(x + sample[None, :] * inputs + feature[:, None], inside, 0.0), total, PRECISION
            )
    if SAMPLES == 1:
        total = tl.sum(total, 1, keep_dims=True)
    if bias is not None and split == 0:
        total += load_float(bias + output, output < outputs)[:, None]
    target = sums + (split * batch + sample[None, :]) * outputs + output[:, None]
    tl.store(target, total, (output < outputs)[:, None] & (sample < batch)[None, :])


def _mask_into(out: Tensor, dense: Tensor, words: Tensor) -> Tensor:
    _apply(ceil_div(out.numel(), _TILE), out, dense, words.contiguous(), out.numel(), TILE=_TILE)
    return out


def apply_mask(dense: Tensor, words: Tensor, straight_through: bool) -> Tensor:
    return _mask_into(new_like(dense), dense.contiguous(), words)


def masked_outer(a: Tensor, b: Tensor, words: Tensor) -> Tensor:
    outer = dense_outer(a, b)
    return _mask_into(outer, outer, words)


def masked_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, transposed: bool, straight_through: bool
) -> Tensor:
    flat, precision = as_matrix(x), dot_precision(x.dtype)
    (batch, inputs), outputs = flat.shape, weight.shape[transposed]
    on_tensor_cores = x.dtype is not torch.float32 or precision == "tf32"
    if not flat.numel() or not outputs or batch > (64 if on_tensor_cores else 1):
        return dense_product(x, apply_mask(weight, words, False), contiguous(bias), transposed)

    samples = 1 if batch == 1 and not (transposed and on_tensor_cores) else 16 if batch <= 16 else 64
    aligned = inputs % 16 == 0 and outputs % 16 == 0 and x.element_size() == 2
    tile_outputs, tile_inputs = (
        (64, 64 if aligned else 32) if samples > 1 else (128, 16) if transposed else (4, 512)
    )
    tiles = ceil_div(outputs, tile_outputs)
    splits, steps = splits_for(tiles, ceil_div(inputs, tile_inputs), most=64)
    out = new_output(x, outputs)
    sums = partial_sums(out, splits)
    _masked_product(
        tiles * splits,
        *(sums, flat.contiguous(), weight.contiguous(), words.contiguous(), contiguous(bias)),
        *(batch, inputs, outputs, steps),
        TRANSPOSED=transposed,
        SAMPLES=samples,
        INPUTS=tile_inputs,
        OUTPUTS=tile_outputs,
        PRECISION=precision,
        num_warps=4 if aligned or samples == 1 else 8,
        num_stages=1,
    )
    return finish_sums(out, sums)
