"""A temporal memory in plain PyTorch, with each step vectorised over its segments."""

import math

import torch
from torch import Tensor

from ...formats.segments import Rules, Segments

CLOCK_STRIDE, SEGMENT_STRIDE = 40503, 25717  # arbitrary, and odd


def advance(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    bursts = columns.new_empty(len(columns), dtype=torch.int64)
    for step, row in enumerate(columns):
        bursts[step] = _step(segments, rules, row, learn)
    return bursts


def predictive_cells(segments: Segments, rules: Rules) -> Tensor:
    rows, _, firing = _excited(segments, rules, _with_absent(segments.active))
    out = torch.zeros_like(segments.active)
    out.view(-1)[segments.owner[rows[firing]]] = True
    return out


def _with_absent(cells: Tensor) -> Tensor:
    """Flat, with a last entry for the absent synapses to read."""
    return torch.cat([cells.flatten(), cells.new_zeros(1)])


def _excited(segments: Segments, rules: Rules, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The segments that reach either threshold, their synapses from active cells, and which are active."""
    presynaptic = segments.presynaptic[: int(segments.counters[1])]
    hits = active.index_select(0, presynaptic.flatten()).view_as(presynaptic)
    overlaps = hits.view(torch.uint8).sum(1, dtype=torch.uint8)
    rows = (overlaps >= min(rules.activation_threshold, rules.matching_threshold)).nonzero()[:, 0]
    connected = (hits[rows] & (segments.permanence[rows] >= rules.connected)).sum(1)
    return rows, overlaps[rows].long(), connected >= rules.activation_threshold


def _step(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    per_column, capacity = segments.active.shape[1], len(segments.owner)
    was_active, had_won = _with_absent(segments.active), segments.winners.flatten().nonzero()[:, 0]
    rows, overlaps, firing = _excited(segments, rules, was_active)
    cells = segments.owner[rows].long()
    homes, matching = cells // per_column, overlaps >= rules.matching_threshold
    correct = firing & columns[homes]
    bursting = columns.index_fill(0, homes[correct], False)

    merit = (overlaps * capacity - rows).where(matching & bursting[homes], -1)
    best = merit.new_zeros(len(columns)).scatter_reduce_(0, homes, merit, "amax")
    learning = correct | (merit == best[homes])
    unmatched = (bursting & (best == 0)).nonzero()[:, 0]
    if learn:
        segments.counters[0] += 1
    novices = _least_used(segments, unmatched)

    segments.winners.zero_().view(-1)[torch.cat([cells[learning], novices])] = True
    torch.logical_or(segments.winners, bursting[:, None], out=segments.active)
    if learn:
        _adapt(segments, rules, rows[matching & ~columns[homes]], was_active, -rules.punishment, 0.0)
        _adapt(segments, rules, rows[learning], was_active, rules.increment, -rules.decrement)
        segments.last_used[rows[learning]] = segments.counters[0]
        if len(had_won):
            new = _allocate(segments, novices)
            wanted = rules.new_synapses - torch.cat([overlaps[learning], torch.zeros_like(new)])
            _grow(
                segments,
                rules,
                torch.cat([rows[learning], new])[wanted > 0],
                wanted[wanted > 0],
                had_won,
                was_active,
            )
    return bursting.sum()


def _lots(segments: Segments, keys: Tensor) -> Tensor:
    return segments.lots[(keys + segments.counters[0] * CLOCK_STRIDE) % len(segments.lots)]


def _least_used(segments: Segments, columns: Tensor) -> Tensor:
    """In each column, a cell with the fewest segments."""
    if not len(columns):
        return columns
    count, per_column = len(segments.lots), segments.active.shape[1]
    cells = columns[:, None] * per_column + torch.arange(per_column, device=columns.device)
    loads = segments.owner[: int(segments.counters[1])].bincount(minlength=count)
    return cells[:, 0] + (loads[cells] * count + _lots(segments, cells)).argmin(1)


def _adapt(segments: Segments, rules: Rules, rows: Tensor, active: Tensor, gain: float, loss: float) -> None:
    if len(rows):
        presynaptic = segments.presynaptic[rows]
        permanence = (segments.permanence[rows] + torch.where(active[presynaptic], gain, loss)).clamp_max_(1)
        dead = permanence <= rules.dead
        segments.presynaptic[rows] = presynaptic.masked_fill_(dead, len(segments.lots))
        segments.permanence[rows] = permanence.masked_fill_(dead, 0)


def _allocate(segments: Segments, cells: Tensor) -> Tensor:
    """A segment for each: the free ones, then the least recently used, but none that has just learned."""
    (clock, used), capacity = segments.counters.tolist(), len(segments.owner)
    rows = torch.arange(used, min(used + len(cells), capacity), device=cells.device)
    if len(rows) < len(cells):
        ages = segments.last_used[:used] * capacity + torch.arange(used, device=cells.device)
        oldest = ages.topk(min(len(cells) - len(rows), used), largest=False).indices
        rows = torch.cat([rows, oldest[segments.last_used[oldest] < clock]])
    if len(rows):
        segments.counters[1] = min(used + len(cells), capacity)
        segments.owner[rows], segments.last_used[rows] = cells[: len(rows)].int(), clock
        segments.presynaptic[rows], segments.permanence[rows] = len(segments.lots), 0
    return rows


def _grow(
    segments: Segments, rules: Rules, rows: Tensor, wanted: Tensor, winners: Tensor, active: Tensor
) -> None:
    """Synapses from random winners that a segment lacks, in place of its weakest from inactive cells."""
    if not len(rows):
        return
    presynaptic, permanence = segments.presynaptic[rows], segments.permanence[rows]
    present, busy = (winners[:, None] == presynaptic[:, None]).any(2), active[presynaptic]
    width = min(len(winners), presynaptic.shape[1])
    lots = _lots(segments, winners + rows[:, None] * SEGMENT_STRIDE).masked_fill_(present, len(segments.lots))
    chosen = lots.topk(width, largest=False).indices
    places = permanence.masked_fill(busy, math.inf).argsort(dim=1, stable=True)[:, :width]
    grown = (
        (torch.arange(width, device=rows.device) < wanted[:, None])
        & ~present.gather(1, chosen)
        & ~busy.gather(1, places)
    )
    where = rows[:, None].expand_as(places)[grown], places[grown]
    segments.presynaptic[where], segments.permanence[where] = winners[chosen[grown]].int(), rules.initial
