"""The selection rule's order as integers, and bisection for the k-th largest of what a program holds.

A key is an int32 that orders as its float32 value does: both zeros get 0, and every NaN the one key above
infinity's. A rank is an int64 that also breaks ties by index, so no two are equal.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.primitives import Scalar, Tile, count_bits, low_bits, pack_words

NO_RANK = tl.constexpr(-(2**63))  # below every real rank
TOP_RANK = tl.constexpr(2**63 - 1)
_SIGN = tl.constexpr(-(2**31))
_INFINITY = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)
_QUICK_ROUNDS = tl.constexpr(18)


def key_step(x: Tensor, boost: Tensor | None) -> int:
    """What all keys are multiples of. Half precision's zero bits shorten searches and lengthen indices."""
    if boost is not None or x.dtype is torch.float32:
        return 1
    return 1 << (16 if x.dtype is torch.bfloat16 else 13)


@triton.jit
def to_key(values: Tile) -> Tile:
    bits = values.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > _INFINITY, _NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def to_value(key: Tile) -> Tile:
    return (tl.abs(key) | (key & _SIGN)).to(tl.float32, bitcast=True)


@triton.jit
def to_rank(values: Tile, index: Tile) -> Tile:
    """`index` must be below `key_step << 32`."""
    return (to_key(values).to(tl.int64) << 32) - index


@triton.jit
def index_of(rank: Tile, STEP: tl.constexpr) -> Tile:
    return -rank & ((STEP << 32) - 1)


@triton.jit
def _bound(key: Tile) -> Tile:
    """The value to compare with: NaN for a key below all values, and infinity for one above all numbers."""
    return to_value(tl.minimum(tl.maximum(key, -_NAN), _INFINITY))


@triton.jit
def exceeding(values: Tile, key: Tile) -> Tile:
    """Flags `to_key(values) > key` for a key below NaN's, in one comparison, as any with NaN fails."""
    return tl.where(values <= _bound(key), 0, 1)


@triton.jit
def words_exceeding(values: Tile, key: Tile) -> Tile:
    """The same for any key, packed."""
    return tl.where(key < _NAN, _dealt_words(exceeding(values, key)), 0)


@triton.jit
def _dealt_words(flags: Tile) -> Tile:
    """Packing leaves each word in many threads, which would repeat its work. A gather deals them out."""
    words = pack_words(flags)
    return tl.reshape(tl.gather(tl.reshape(words, (words.numel,)), tl.arange(0, words.numel), 0), words.shape)


@triton.jit
def _halfway(low: Tile, high: Tile) -> Tile:
    """Rounded up, and safe from overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _count(flags: Tile, LOADS: tl.constexpr) -> Tile:
    """Sums float32 flags by row. Floats spare the integer unit; across threads, integers sum in one step."""
    by_thread = tl.sum(tl.reshape(flags, (flags.shape[0], LOADS, flags.shape[1] // LOADS)), 1)
    return tl.sum(by_thread.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _narrow(
    values: Tile,
    probe: Tile,
    low: Tile,
    high: Tile,
    over_low: Tile,
    over_high: Tile,
    k: Scalar,
    LOADS: tl.constexpr,
) -> tuple[Tile, Tile, Tile, Tile]:
    """Moves one end to `probe`, a value or a key, so that `over_low >= k > over_high` still holds."""
    over = _count(
        tl.where(values <= (probe if probe.dtype.is_floating() else _bound(probe)), 0.0, 1.0), LOADS
    )
    rises = over >= k
    low, high = tl.where(rises, probe, low), tl.where(rises, high, probe)
    return low, high, tl.where(rises, over, over_low), tl.where(rises, over_high, over)


@triton.jit
def _any(flags: Tile) -> Scalar:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def padded(values: Tile, n: Scalar) -> Tile:
    """Minus infinity past the first `n` of each row: last in order, and so the last to win."""
    return tl.where(tl.arange(0, values.shape[1])[None, :] < n, values, -float("inf"))


@triton.jit
def bracket(
    values: Tile, n: Scalar, k: Scalar, STEP: tl.constexpr, LOADS: tl.constexpr
) -> tuple[Tile, Tile, Tile, Tile]:
    """For each row, two keys with only ties between them, and how many values exceed each.

    At least `k` exceed the lower and fewer the higher. Past its first `n` values, a row must repeat some of
    those. `LOADS` is how many vectors of a row each thread holds.
    """
    # `over_low` values exceed `low`, and `over_high` exceed `high`. An unmoved end is out of range.
    low, top = tl.min(values, 1, keep_dims=True), tl.max(values, 1, keep_dims=True)
    if _any(low == -float("inf")):
        low = tl.min(tl.where(values == -float("inf"), float("inf"), values), 1, keep_dims=True)
    values, high = padded(values, n), top
    over_low, over_high = tl.full(low.shape, values.shape[1], tl.int32), tl.zeros(low.shape, tl.int32)

    # Most rows settle here. Every thread repeats a round's scalar work, so there is as little as can be.
    rounds = 0
    while _any((over_low > k) & (high - low > tl.abs(low) * (STEP * 2.0**-24))) & (rounds < _QUICK_ROUNDS):
        low, high, over_low, over_high = _narrow(
            values, 0.5 * low + 0.5 * high, low, high, over_low, over_high, k, LOADS
        )
        rounds += 1

    first = tl.where(over_low == values.shape[1], -_INFINITY - STEP, to_key(low)) & -STEP
    last = first
    if _any(over_low > k):
        last = tl.where(over_high == 0, tl.minimum(to_key(top), _INFINITY) + STEP, to_key(high)) & -STEP
        first, last, over_low, over_high = _settle(values, first, last, over_low, over_high, k, STEP, LOADS)
    return first, tl.where(over_high == 0, _NAN, last), over_low, over_high


@triton.jit
def losing_ties(values: Tile, low: Tile, high: Tile, places: Tile) -> Tile:
    """Words that flag the values between the keys `low` and `high`, but for the first `places` of them."""
    tied = tl.where(values <= _bound(high), 1, (high >= _NAN).to(tl.int32))
    words = _dealt_words(tl.where(values <= _bound(low), 0, tied))
    return words & ~_first_bits(words, places)


@triton.jit
def _settle(
    values: Tile,
    low: Tile,
    high: Tile,
    over_low: Tile,
    over_high: Tile,
    k: Scalar,
    STEP: tl.constexpr,
    LOADS: tl.constexpr,
) -> tuple[Tile, Tile, Tile, Tile]:
    """Narrows two keys until only ties lie between them."""
    halve = True
    while _any((low + STEP < high) & (over_low > k)):
        probe = _halfway(low, high) & -STEP
        if not halve:  # the least value left is often the tie itself
            least = tl.min(tl.where(values <= _bound(low), float("inf"), values), 1, keep_dims=True)
            probe = tl.minimum(to_key(least), high - STEP)
            low = tl.maximum(low, probe - STEP)
        halve = not halve
        probe = tl.where(low + STEP < high, probe, low)
        low, high, over_low, over_high = _narrow(values, probe, low, high, over_low, over_high, k, LOADS)
    return low, high, over_low, over_high


@triton.jit
def _first_bits(words: Tile, count: Tile) -> Tile:
    """Clears all but the first `count` set bits of each row of words."""
    counts = count_bits(words)
    if words.shape[1] > 8:
        allowed = count - (tl.cumsum(counts, 1) - counts)
    else:  # Triton 3.6 cannot scan a row that is shorter than a thread's share
        index = tl.arange(0, words.shape[1])
        allowed = count - tl.sum(
            tl.where((index[None, :] < index[:, None])[None, :, :], counts[:, None, :], 0), 2
        )
    width = tl.zeros_like(words)
    for power in tl.static_range(5, -1, -1):
        wider = width + (1 << power)
        width = tl.where(count_bits(words & low_bits(wider)) <= allowed, wider, width)
    return words & low_bits(width)


@triton.jit
def rank_bound(ranks: Tile, k: Scalar, slack: Scalar) -> Scalar:
    """A bound that `k` to `k + slack` of `ranks` reach, or that all real ones reach if they are fewer."""
    reached = tl.sum((ranks != NO_RANK).to(tl.int32))
    low, high = tl.full((), NO_RANK + 1, tl.int64), tl.full((), TOP_RANK, tl.int64)
    rounds = 0
    while (low < high) & (reached > k + slack):
        if rounds % 12 == 0:  # moving the ends onto real ranks skips the bits that they share
            low = tl.min(tl.where(ranks >= low, ranks, TOP_RANK))
            high = tl.max(tl.where(ranks <= high, ranks, NO_RANK))
        rounds += 1
        middle = _halfway(low, high)
        count = tl.sum((ranks >= middle).to(tl.int32))
        if count >= k:
            low, reached = middle, count
        else:
            high = middle - 1
    return low
