"""Device functions that several families use."""

from typing import TypeAlias

import triton
import triton.language as tl

from .. import philox

# Names for the annotations of kernels, where Triton sees every run-time value as a tensor.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Source: TypeAlias = tl.tuple

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NOISE_RUN = tl.constexpr(philox.RUN)


@triton.jit
def program() -> Scalar:
    """This program's number, wide enough to multiply by any stride."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def span(tile: Scalar, SIZE: tl.constexpr) -> Tile:
    """The indices of one tile."""
    return tl.arange(0, SIZE) + tile * SIZE


@triton.jit
def left_in(count: Scalar, tile: Scalar, SIZE: tl.constexpr) -> Scalar:
    """How much of a tile lies within `count`. As an int32, it makes a bounds check one instruction."""
    return tl.minimum(count - tile * SIZE, SIZE).to(tl.int32)


@triton.jit
def load_float(pointers: Pointer, mask: Tile) -> Tile:
    """float32 values, zero outside `mask`."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def pack_words(flags: Tile) -> Tile:
    """Flags `(rows, n)` to int32 words `(rows, n / 32)`."""
    by_word = tl.reshape(flags.to(tl.int32), (flags.shape[0], flags.shape[1] // 32, 32))
    return tl.sum(by_word << tl.arange(0, 32)[None, None, :], 2)


@triton.jit
def low_bits(count: Tile) -> Tile:
    """Words with their lowest `count` bits set, for any `count`."""
    return tl.where(count >= 32, -1, (1 << tl.minimum(tl.maximum(count, 0), 31)) - 1)


@triton.jit
def keep(values: Tile, flags: Tile) -> Tile:
    """float32 `values` where the flag is 1, and 0 where it is 0, even for NaN."""
    return (values.to(tl.int32, bitcast=True) * flags).to(tl.float32, bitcast=True)


@triton.jit
def load_windows(words: Pointer, first: Tile, end: Scalar) -> Tile:
    """The 32 bits from each flat position `first` on, reading no word wholly past position `end`."""
    shift = (first & 31).to(tl.int32)
    low = tl.load(words + (first >> 5), first < end, 0).to(tl.uint32)
    high = tl.load(words + (first >> 5) + 1, (shift > 0) & (first - shift + 32 < end), 0).to(tl.uint32)
    return (((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> shift).to(tl.int32)


@triton.jit
def unpack_words(words: Tile) -> Tile:
    """int32 words `(rows, n)` to flags `(rows, 32 * n)`, each 0 or 1."""
    flags = (words[:, :, None] >> tl.arange(0, 32)[None, None, :]) & 1
    return tl.reshape(flags, (words.shape[0], 32 * words.shape[1]))


@triton.jit
def load_flags(words: Pointer, tile: Scalar, count: Scalar, SIZE: tl.constexpr) -> Tile:
    """The flags `(1, SIZE)` of one tile of a mask of `count` elements."""
    word = span(tile, SIZE // 32)[None, :]
    return unpack_words(tl.load(words + word, word * 32 < count, 0))


@triton.jit
def count_bits(words: Tile) -> Tile:
    """The compiler turns this into one instruction, which the interpreter could not call by name."""
    pairs = words.to(tl.uint32)
    pairs -= (pairs >> 1) & 0x55555555
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def lowest_bit(words: Tile) -> Tile:
    """The place of each word's lowest set bit, or 0 if it has none."""
    return count_bits(~words & (words - 1)) & 31


@triton.jit
def dot(a: Tile, b: Tile, total: Tile, PRECISION: tl.constexpr) -> Tile:
    """`total + a @ b`."""
    if INTERPRETED:  # it would multiply the bit patterns of bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def random_words(seed: Scalar, counter: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    """The four words of each int64 counter. `philox.py` defines which elements get them."""
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, low * 0, low * 0)


@triton.jit
def to_uniform(noise: Tile) -> Tile:
    return (noise >> 9).to(tl.float32) * 2.0**-23 + 2.0**-24
