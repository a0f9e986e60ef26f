"""The dendritic segments of a temporal memory, and the rules by which they learn."""

from typing import NamedTuple

from torch import Tensor


class Segments(NamedTuple):
    """Tensors of a fixed capacity, which learning rewrites in place. Cells are numbered by column."""

    presynaptic: Tensor  # int32 (segments, synapses): the cell that each listens to, or the number of cells
    permanence: Tensor  # float32, the same: 0 where there is no synapse
    owner: Tensor  # int32 (segments,): the cell that each belongs to
    last_used: Tensor  # int64 (segments,): the clock when each last learned
    counters: Tensor  # int64 (2,): the clock, which counts learning steps, and how many segments are in use
    lots: Tensor  # int32 (cells,): a permutation, from which the random choices are drawn
    active: Tensor  # bool (columns, cells a column), after the latest step
    winners: Tensor  # the same


class Rules(NamedTuple):
    """The thresholds count synapses from active cells. The others are permanences, or changes to them."""

    activation_threshold: int
    matching_threshold: int
    new_synapses: int
    initial: float
    connected: float
    increment: float
    decrement: float
    punishment: float
    dead: float  # a synapse at or below this is removed
