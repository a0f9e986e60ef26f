"""A temporal memory in Triton. A step is five launches, and never waits for the host.

Lists are filled in any order, but no choice depends on it, so the result is the reference's, bit for bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.segments import Rules, Segments
from ...runtime.gpu.launch import ceil_div, kernel
from ...runtime.gpu.primitives import Pointer, Scalar, Tile, program, span
from ...runtime.gpu.proven import may_run
from . import reference

_CLOCK_STRIDE, _SEGMENT_STRIDE = tl.constexpr(reference.CLOCK_STRIDE), tl.constexpr(reference.SEGMENT_STRIDE)
_MOST = tl.constexpr(2**62)  # above every merit, key and cell
_TILE = 2048
_COLUMNS = 64
_GROWERS = 64


class Sizes(NamedTuple):
    capacity: Any
    synapses: Any
    columns: Any
    per_column: Any
    cells: Any


class Scratch(NamedTuple):
    """What a step's kernels tell each other. The first three start each step as zeros."""

    lengths: Any  # of `had_won` and `growing`
    best: Any  # the highest merit in each active column
    loads: Any  # the segments of each cell
    merits: Any  # of each segment
    overlaps: Any  # each segment's synapses from active cells
    was_active: Any
    had_won: Any  # a list of cells
    novices: Any  # the cell of each column that needs a new segment, or `_MOST`
    growing: Any  # a list of segments


@triton.jit
def _used(memory: Segments, sizes: Sizes) -> Scalar:
    return tl.minimum(tl.maximum(tl.load(memory.counters + 1), 0), sizes.capacity)


@triton.jit
def _owners(memory: Segments, sizes: Sizes, row: Tile, real: Tile) -> Tile:
    return tl.minimum(tl.maximum(tl.load(memory.owner + row, real, 0), 0), sizes.cells - 1)


@triton.jit
def _lots(memory: Segments, sizes: Sizes, keys: Tile, clock: Scalar) -> Tile:
    return tl.load(memory.lots + tl.abs((keys + clock * _CLOCK_STRIDE) % sizes.cells)).to(tl.int64)


@triton.jit
def _synapses(
    memory: Segments, sizes: Sizes, active: Pointer, at: Tile, inside: Tile
) -> tuple[Tile, Tile, Tile]:
    """Their cells, their permanences, and whether those cells are active."""
    cell, permanence = (
        tl.load(memory.presynaptic + at, inside, -1),
        tl.load(memory.permanence + at, inside, 0.0),
    )
    return cell, permanence, tl.load(active + cell, (cell >= 0) & (cell < sizes.cells), 0) != 0


@triton.jit
def _append(items: Pointer, length: Pointer, item: Tile, chosen: Tile) -> None:
    tl.store(items + tl.atomic_add(length + item * 0, 1, chosen, sem="relaxed"), item, chosen)


@kernel()
def _excite(
    columns: Pointer,
    memory: Segments,
    scratch: Scratch,
    sizes: Sizes,
    rules: Rules,
    ROWS: tl.constexpr,
    SYNAPSES: tl.constexpr,
) -> None:
    """Ranks each column's segments: active ones above matching ones, and those by overlap and then by age.

    Without `scratch`, `columns` is an output that gets a flag for each predicted cell.
    """
    row, synapse = span(program(), ROWS), tl.arange(0, SYNAPSES)[None, :]
    real = row < _used(memory, sizes)
    inside = real[:, None] & (synapse < sizes.synapses)
    _, permanence, hit = _synapses(
        memory, sizes, memory.active, row[:, None] * sizes.synapses + synapse, inside
    )
    firing = tl.sum((hit & (permanence >= rules.connected)).to(tl.int32), 1) >= rules.activation_threshold
    owner = _owners(memory, sizes, row, real)
    if scratch is None:
        tl.store(columns + owner, 1, firing)
    else:
        overlap, home = tl.sum(hit.to(tl.int32), 1).to(tl.int64), owner // sizes.per_column
        merit = tl.where(overlap >= rules.matching_threshold, overlap * sizes.capacity - row, 0)
        merit = tl.where(firing, _MOST, merit)
        tl.store(scratch.merits + row, merit, real)
        tl.store(scratch.overlaps + row, overlap, real)
        tl.atomic_max(scratch.best + home, merit, (merit > 0) & (tl.load(columns + home) != 0), sem="relaxed")
        tl.atomic_add(scratch.loads + owner, 1, real, sem="relaxed")


@kernel("learn")
def _activate(
    columns: Pointer,
    bursts: Pointer,
    memory: Segments,
    scratch: Scratch,
    sizes: Sizes,
    learn: Scalar,
    COLUMNS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Sets aside the last step's cells and bursts the unpredicted columns. Unmatched ones choose a novice."""
    column, clock = span(program(), COLUMNS)[:, None], tl.load(memory.counters) + learn
    real = column < sizes.columns
    best = tl.load(scratch.best + column, real, 0)
    bursting = (tl.load(columns + column, real, 0) != 0) & (best < _MOST)
    tl.atomic_add(bursts, tl.sum(bursting.to(tl.int64)), sem="relaxed")
    least, novice = tl.full((COLUMNS, 1), _MOST, tl.int64), tl.full((COLUMNS, 1), _MOST, tl.int64)
    for done in range(0, sizes.per_column, CELLS):
        place = done + tl.arange(0, CELLS)[None, :]
        cell, inside = column * sizes.per_column + place, real & (place < sizes.per_column)
        tl.store(scratch.was_active + cell, tl.load(memory.active + cell, inside), inside)
        _append(scratch.had_won, scratch.lengths, cell, tl.load(memory.winners + cell, inside, 0) != 0)
        key = tl.load(scratch.loads + cell, inside, 0) * sizes.cells + _lots(memory, sizes, cell, clock)
        key = tl.where(inside & bursting & (best == 0), key, _MOST)
        lowest = tl.min(key, 1, keep_dims=True)
        novice = tl.where(
            lowest < least, tl.min(tl.where(key == lowest, cell, _MOST), 1, keep_dims=True), novice
        )
        least = tl.minimum(least, lowest)
    tl.store(scratch.novices + column, novice, real)
    tl.debug_barrier()  # other threads may have read the cells that these overwrite
    for done in range(0, sizes.per_column, CELLS):
        place = done + tl.arange(0, CELLS)[None, :]
        cell, inside = column * sizes.per_column + place, real & (place < sizes.per_column)
        tl.store(memory.active + cell, bursting, inside)
        tl.store(memory.winners + cell, cell == novice, inside)


@kernel("learn")
def _adapt(
    columns: Pointer,
    memory: Segments,
    scratch: Scratch,
    sizes: Sizes,
    rules: Rules,
    learn: Scalar,
    ROWS: tl.constexpr,
    SYNAPSES: tl.constexpr,
) -> None:
    """A column's best segments learn, and their cells win. Those that matched in vain are punished."""
    row, synapse = span(program(), ROWS), tl.arange(0, SYNAPSES)[None, :]
    real = row < _used(memory, sizes)
    merit, overlap = tl.load(scratch.merits + row, real, 0), tl.load(scratch.overlaps + row, real, 0)
    owner = _owners(memory, sizes, row, real)
    home = owner // sizes.per_column
    learning = (merit > 0) & (merit == tl.load(scratch.best + home))
    tl.store(memory.winners + owner, 1, learning)
    tl.store(memory.active + owner, 1, learning)
    if learn != 0:
        punished = (overlap >= rules.matching_threshold) & (tl.load(columns + home) == 0)
        at, inside = (
            row[:, None] * sizes.synapses + synapse,
            (learning | punished)[:, None] & (synapse < sizes.synapses),
        )
        cell, permanence, hit = _synapses(memory, sizes, scratch.was_active, at, inside)
        taught, chided = (
            tl.where(hit, rules.increment, -rules.decrement),
            tl.where(hit, -rules.punishment, 0.0),
        )
        permanence = tl.minimum(permanence + tl.where(learning[:, None], taught, chided), 1.0)
        tl.debug_barrier()
        tl.store(memory.presynaptic + at, tl.where(permanence <= rules.dead, sizes.cells, cell), inside)
        tl.store(memory.permanence + at, tl.where(permanence <= rules.dead, 0.0, permanence), inside)
        tl.store(memory.last_used + row, tl.load(memory.counters) + 1, learning)
        _append(scratch.growing, scratch.lengths + 1, row, learning & (overlap < rules.new_synapses))


@triton.jit
def _next_oldest(
    memory: Segments, sizes: Sizes, used: Scalar, clock: Scalar, after: Scalar, TILE: tl.constexpr
) -> Scalar:
    """The least `last_used * capacity + row` above `after`, among the segments that have not just learned."""
    least = tl.full((TILE,), _MOST, tl.int64)
    for done in range(0, used, TILE):
        row = done + tl.arange(0, TILE)
        last_used = tl.load(memory.last_used + row, row < used, clock)
        age = last_used * sizes.capacity + row
        least = tl.minimum(least, tl.where((last_used < clock) & (age > after), age, _MOST))
    return tl.min(least)


@kernel()
def _allocate(
    novices: Pointer,
    memory: Segments,
    scratch: Scratch,
    sizes: Sizes,
    TILE: tl.constexpr,
    SYNAPSES: tl.constexpr,
) -> None:
    """One program gives each novice a segment, a free one or else the oldest, and moves the counters on."""
    clock, old = tl.load(memory.counters) + 1, _used(memory, sizes)
    used, age, listed = old, tl.full((), -1, tl.int64), tl.load(scratch.lengths + 1)
    synapse = tl.arange(0, SYNAPSES)
    for done in range(0, tl.where(tl.load(scratch.lengths) > 0, sizes.columns, 0), TILE):
        column = done + tl.arange(0, TILE)
        waiting = tl.load(novices + column, column < sizes.columns, _MOST)
        for _ in range(tl.sum((waiting < _MOST).to(tl.int32))):
            cell, row = tl.min(waiting), used
            waiting = tl.where(waiting == cell, _MOST, waiting)
            if used < sizes.capacity:
                used += 1
            elif age < _MOST:
                age = _next_oldest(memory, sizes, old, clock, age, TILE)
                row = age % sizes.capacity
            if age < _MOST:
                tl.store(memory.owner + row, cell)
                tl.store(memory.last_used + row, clock)
                tl.store(
                    memory.presynaptic + row * sizes.synapses + synapse, sizes.cells, synapse < sizes.synapses
                )
                tl.store(memory.permanence + row * sizes.synapses + synapse, 0.0, synapse < sizes.synapses)
                tl.store(scratch.overlaps + row, 0)
                tl.store(scratch.growing + listed, row)
                listed += 1
    tl.debug_barrier()
    tl.store(scratch.lengths + 1, listed)
    tl.store(memory.counters, clock)
    tl.store(memory.counters + 1, used)


@kernel()
def _grow(
    growing: Pointer,
    memory: Segments,
    scratch: Scratch,
    sizes: Sizes,
    rules: Rules,
    WINNERS: tl.constexpr,
    SYNAPSES: tl.constexpr,
) -> None:
    """Synapses from the winners with the lowest lots, in place of a segment's weakest from inactive cells."""
    clock, winners, synapse = tl.load(memory.counters), tl.load(scratch.lengths), tl.arange(0, SYNAPSES)
    for index in range(program(), tl.load(scratch.lengths + 1), tl.num_programs(0)):
        row = tl.load(growing + index)
        at, inside = row * sizes.synapses + synapse, synapse < sizes.synapses
        cells, permanence, busy = _synapses(memory, sizes, scratch.was_active, at, inside)
        busy |= ~inside
        for _ in range(tl.minimum(rules.new_synapses - tl.load(scratch.overlaps + row), winners)):
            least = tl.full((WINNERS,), _MOST, tl.int64)
            for done in range(0, winners, WINNERS):
                slot = done + tl.arange(0, WINNERS)
                winner = tl.load(scratch.had_won + slot, slot < winners, 0)
                present = tl.max((winner.to(tl.int32)[:, None] == cells[None, :]).to(tl.int32), 1) != 0
                key = _lots(memory, sizes, winner + row * _SEGMENT_STRIDE, clock) << 31 | winner
                least = tl.minimum(least, tl.where((slot < winners) & ~present, key, _MOST))
            chosen = tl.min(least)
            weakest = tl.argmin(tl.where(busy, float("inf"), permanence), 0)
            grown = (synapse == weakest) & ~busy & (chosen < _MOST)
            cells = tl.where(grown, (chosen & (2**31 - 1)).to(tl.int32), cells)
            permanence, busy = tl.where(grown, rules.initial, permanence), busy | grown
        tl.debug_barrier()
        tl.store(memory.presynaptic + at, cells, inside)
        tl.store(memory.permanence + at, permanence, inside)


def _runs_on(segments: Segments) -> bool:
    names = _excite.name, _activate.name, _adapt.name, _allocate.name, _grow.name
    return may_run(*names) and all(each.is_contiguous() for each in segments)


def _described(segments: Segments) -> tuple[Segments, Sizes, dict[str, int]]:
    """With its flags as bytes, its sizes, and the tile of the kernels that read every segment."""
    memory = segments._replace(
        active=segments.active.view(torch.uint8), winners=segments.winners.view(torch.uint8)
    )
    sizes = Sizes._make((*segments.presynaptic.shape, *segments.active.shape, segments.active.numel()))
    width = 32 if sizes.synapses <= 32 else 256
    return memory, sizes, {"ROWS": 512 // width, "SYNAPSES": width}


def advance(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    if not _runs_on(segments):
        return reference.advance(segments, rules, columns, learn)
    memory, sizes, tile = _described(segments)
    width, by_segment = tile["SYNAPSES"], ceil_div(sizes.capacity, tile["ROWS"])
    new = memory.counters.new_empty
    zeroed, bursts = new(2 + sizes.columns + sizes.cells), memory.counters.new_zeros(len(columns))
    lengths, best, loads = zeroed.split([2, sizes.columns, sizes.cells])
    scratch = Scratch(
        lengths,
        best,
        loads,
        merits=new(sizes.capacity),
        overlaps=new(sizes.capacity),
        was_active=torch.empty_like(memory.active),
        had_won=new(sizes.cells),
        novices=new(sizes.columns),
        growing=new(sizes.capacity),
    )
    state = memory, scratch, sizes
    for step, burst in zip(columns.contiguous().view(torch.uint8), bursts, strict=True):
        zeroed.zero_()
        _excite(by_segment, step, *state, rules, **tile)
        _activate(
            ceil_div(sizes.columns, _COLUMNS), step, burst, *state, int(learn), COLUMNS=_COLUMNS, CELLS=8
        )
        _adapt(by_segment, step, *state, rules, int(learn), **tile)
        if learn:
            _allocate(1, scratch.novices, *state, TILE=_TILE, SYNAPSES=width, num_warps=8)
            growers = min(_GROWERS, sizes.capacity)
            _grow(growers, scratch.growing, *state, rules, WINNERS=_TILE // width, SYNAPSES=width)
    return bursts


def predictive_cells(segments: Segments, rules: Rules) -> Tensor:
    if not _runs_on(segments):
        return reference.predictive_cells(segments, rules)
    memory, sizes, tile = _described(segments)
    out = torch.zeros_like(segments.active)
    _excite(ceil_div(sizes.capacity, tile["ROWS"]), out.view(torch.uint8), memory, None, sizes, rules, **tile)
    return out
