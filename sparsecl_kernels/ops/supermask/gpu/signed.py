"""The frozen layer, from two bits a weight."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.costs import precision_of
from ....runtime.gpu.launch import ceil_div, kernel, rounded, splits_for
from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Tile,
    dot,
    left_in,
    load_float,
    load_windows,
    program,
    span,
)
from ....runtime.gpu.proven import may_run
from ....runtime.gpu.sums import finish_sums, partial_sums
from ...products import as_matrix, dense_product, new_output
from .elementwise import signed_weight
from .stacks import add_under, load_terms, terms_by_bit

# Past these, decoding the weight once for cuBLAS is faster. In strict float32 cuBLAS has no tensor cores.
_LARGEST_BATCH = {"half": 128, "tf32": 42, "ieee": math.inf}
# Each with the programs that fill a GPU.
_TILES = (
    ({"SAMPLES": 16, "OUTPUTS": 64, "INPUTS": 128, "num_stages": 1}, 1024),
    ({"SAMPLES": 64, "OUTPUTS": 64, "INPUTS": 128, "num_stages": 1}, 1024),
    ({"SAMPLES": 128, "OUTPUTS": 64, "INPUTS": 64, "num_stages": 3}, 264),
)


@triton.jit
def _signs(kept: Tile, negative: Tile, DTYPE: tl.constexpr) -> Tile:
    """Words `(rows, n)` to 0 or ±2, `(rows, 32 * n)`, in the order 0, 16, 1, 17, ... within each word.

    In that order one shift places two weights at once, and 2 is a single bit in both half precisions.
    """
    up = (15 - tl.arange(0, 16))[None, None, :]
    pairs = ((kept[:, :, None].to(tl.uint32) << up) >> 1) & 0x40004000
    pairs |= (negative[:, :, None].to(tl.uint32) << up) & 0x80008000
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(halves, (kept.shape[0], 32 * kept.shape[1])).to(DTYPE, bitcast=True)


@kernel("batch")
def _interleave(
    parts: Pointer,
    x: Pointer,
    batch: Scalar,
    inputs: Scalar,
    padded: Scalar,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Puts `x` in the order of `_signs`. float32 becomes three bfloat16 parts that sum to it exactly."""
    sample, place = program() // tl.cdiv(padded, TILE), span(program() % tl.cdiv(padded, TILE), TILE)
    feature = place // 32 * 32 + place % 32 // 2 + place % 2 * 16
    rest = load_float(x + sample * inputs + feature, feature < inputs)
    for part in tl.static_range(PARTS):
        piece = (
            rest if PARTS == 1 else (rest.to(tl.int32, bitcast=True) & -(2**16)).to(tl.float32, bitcast=True)
        )
        tl.store(parts + (part * batch + sample) * padded + place, piece, place < padded)
        rest = tl.where(rest == piece, 0.0, rest - piece)


@kernel("batch")
def _signed_product(
    sums: Pointer,
    x: Pointer,
    words: Pointer,
    negative: Pointer,
    batch: Scalar,
    inputs: Scalar,
    outputs: Scalar,
    padded: Scalar,
    steps: Scalar,
    scale: Scalar,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Fills one split of `sums` `(splits, batch, outputs)` from `steps` tiles of the inputs."""
    tile, rest = program() % tl.cdiv(outputs, OUTPUTS), program() // tl.cdiv(outputs, OUTPUTS)
    strip, split = rest % tl.cdiv(batch, SAMPLES), rest // tl.cdiv(batch, SAMPLES)
    output, sample = span(tile, OUTPUTS)[:, None], tl.arange(0, SAMPLES)[None, :]
    x, real = x + strip * SAMPLES * padded, sample < left_in(batch, strip, SAMPLES)
    end = tl.cast(outputs, tl.int64) * inputs
    total = tl.zeros((OUTPUTS, SAMPLES), tl.float32)
    for step in range(split * steps, tl.minimum(split * steps + steps, padded // INPUTS)):
        # Bits past the end of a row meet the zeros that pad `x`.
        first = output * inputs + step * INPUTS + 32 * tl.arange(0, INPUTS // 32)[None, :]
        signs = _signs(
            load_windows(words, first, end), load_windows(negative, first, end), x.dtype.element_ty
        )
        samples = tl.load(
            x + step * INPUTS + sample.to(tl.int64) * padded + tl.arange(0, INPUTS)[:, None], real, 0.0
        )
        total = dot(signs, samples, total, "ieee")
    target = sums + (split * batch + strip * SAMPLES + sample) * outputs + output
    tl.store(target, total * (0.5 * scale), (output < outputs) & real)


@kernel("outputs")
def _signed_vector(
    out: Pointer,
    terms: Pointer,
    words: Pointer,
    negative: Pointer,
    inputs: Scalar,
    outputs: Scalar,
    scale: Scalar,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One sample. A thread reads a word's 32 inputs once for `OUTPUTS` rows."""
    end, row_words = outputs.to(tl.int64) * inputs, tl.cdiv(inputs, 32)
    totals = (tl.zeros((LANES,), tl.float32),) * OUTPUTS
    for step in range(tl.cdiv(row_words, LANES)):
        word = span(step, LANES)
        by_bit, added = load_terms(terms, word, row_words), ()
        for row in tl.static_range(OUTPUTS):
            # Bits past the end of a row meet zero terms.
            first = (program() * OUTPUTS + row) * inputs + 32 * word
            kept, signs = load_windows(words, first, end), load_windows(negative, first, end)
            added += (-add_under(-add_under(totals[row], kept & ~signs, by_bit), kept & signs, by_bit),)
        totals = added
    for row in tl.static_range(OUTPUTS):
        tl.store(
            out + program() * OUTPUTS + row, tl.sum(totals[row]) * scale, program() * OUTPUTS + row < outputs
        )


def signed_linear(x: Tensor, words: Tensor, negative: Tensor, outputs: int, scale: float) -> Tensor:
    flat = as_matrix(x)
    (batch, inputs), parts = flat.shape, 3 if x.dtype is torch.float32 else 1
    fits = batch * parts <= _TILES[1][0]["SAMPLES"] or may_run("supermask.signed_product in strips")
    if not (flat.numel() and outputs and fits) or batch > _LARGEST_BATCH[precision_of(x.dtype)]:
        weight = signed_weight(x, words, negative, outputs * inputs, scale)
        return dense_product(x, weight.view(outputs, inputs), None, False)

    out, bits, scale = (
        new_output(x, outputs),
        (words.contiguous(), negative.contiguous()),
        rounded(scale, x.dtype),
    )
    if batch == 1:
        terms = terms_by_bit(flat, None)
        _signed_vector(
            ceil_div(outputs, 8), out, terms, *bits, inputs, outputs, scale, OUTPUTS=8, LANES=64, num_warps=2
        )
        return out

    tile, programs = next((each for each in _TILES if batch * parts <= each[0]["SAMPLES"]), _TILES[-1])
    tiles = ceil_div(outputs, tile["OUTPUTS"]) * ceil_div(batch * parts, tile["SAMPLES"])
    padded = ceil_div(inputs, tile["INPUTS"]) * tile["INPUTS"]
    pieces = x.new_empty(parts * batch, padded, dtype=torch.bfloat16 if parts > 1 else x.dtype)
    _interleave(
        batch * ceil_div(padded, 512), pieces, flat.contiguous(), batch, inputs, padded, PARTS=parts, TILE=512
    )
    splits, steps = splits_for(tiles, padded // tile["INPUTS"], programs)
    sums = partial_sums(out, splits * parts)
    _signed_product(
        tiles * splits, sums, pieces, *bits, len(pieces), inputs, outputs, padded, steps, scale, **tile
    )
    return finish_sums(out, sums)
