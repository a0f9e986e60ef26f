"""The temporal memory of Hawkins and Ahmad (2016), which learns sequences online and without gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from ...formats.segments import Rules, Segments
from ...formats.winners import Winners
from ...ops.temporal_memory import advance, predictive_cells
from ...runtime.checks import check_device, check_fraction, check_integer, check_tensor
from ...runtime.plans import forget_plans
from ...runtime.precision import sparing

_ROUNDING = 1e-5  # so that 0.3 + 0.1 + 0.1 reaches 0.5, and 0.3 - 0.1 - 0.1 - 0.1 reaches 0
_MOST_INDICES, _MOST_SYNAPSES = 2**31 - 1, 255


class TemporalMemory(nn.Module):
    """Reads a stream of sets of active columns, and predicts the next from all that came before.

    A cell has segments, which have synapses from other cells. A segment with `activation_threshold` synapses
    from active cells, each with a permanence of at least `connected`, predicts its cell. An active column
    with no predicted cell bursts; then its segment with most such synapses of any permanence learns, if they
    are `matching_threshold`, or else a new one. A segment that learns gains `increment` on those synapses,
    loses `decrement` on the others, and grows more, at `initial`, until they are `new_synapses`. A matching
    segment whose column stays silent loses `punishment` on them.

    There is room for `segments` in all, with `synapses` each. Beyond that the least recently used segment,
    or the weakest synapse, gives way. It learns in training mode only.
    """

    presynaptic: Tensor
    permanence: Tensor
    owner: Tensor
    last_used: Tensor
    counters: Tensor
    lots: Tensor
    active: Tensor
    winners: Tensor

    def __init__(
        self,
        columns: int = 2048,
        cells: int = 32,
        *,
        segments: int = 65536,
        synapses: int = 32,
        activation_threshold: int = 13,
        matching_threshold: int = 10,
        new_synapses: int = 20,
        initial: float = 0.21,
        connected: float = 0.5,
        increment: float = 0.1,
        decrement: float = 0.1,
        punishment: float = 0.02,
        device: Any = None,
    ) -> None:
        super().__init__()
        columns = check_integer("columns", columns, 1, _MOST_INDICES)
        cells = check_integer("cells", cells, 1, _MOST_INDICES // columns)
        segments = check_integer("segments", segments, 1, _MOST_INDICES)
        synapses = check_integer("synapses", synapses, 1, _MOST_SYNAPSES)
        new_synapses = check_integer("new_synapses", new_synapses, 1, synapses)
        fractions = {
            "initial": initial,
            "connected": connected,
            "increment": increment,
            "decrement": decrement,
            "punishment": punishment,
        }
        for name, value in fractions.items():
            check_fraction(name, value)
        self.rules = Rules(
            check_integer("activation_threshold", activation_threshold, 1, new_synapses),
            check_integer("matching_threshold", matching_threshold, 1, new_synapses),
            new_synapses,
            *map(float, (initial, connected - _ROUNDING, increment, decrement, punishment, _ROUNDING)),
        )
        empty = Segments(
            presynaptic=torch.full((segments, synapses), columns * cells, dtype=torch.int32),
            permanence=torch.zeros(segments, synapses, dtype=torch.float32),
            owner=torch.zeros(segments, dtype=torch.int32),
            last_used=torch.zeros(segments, dtype=torch.int64),
            counters=torch.zeros(2, dtype=torch.int64),
            lots=torch.randperm(columns * cells, dtype=torch.int32),
            active=torch.zeros(columns, cells, dtype=torch.bool),
            winners=torch.zeros(columns, cells, dtype=torch.bool),
        )
        for name, tensor in empty._asdict().items():
            self.register_buffer(name, tensor.to(device))

    @property
    def num_segments(self) -> int:
        """How many are in use."""
        return int(self.counters[1])

    def forward(self, input: Tensor | Winners) -> Tensor:
        """Takes one step, `(columns,)`, or several, `(steps, columns)`. Entries other than zero are active.

        Returns each step's anomaly score: the share of its active columns that burst, or 0 if there are none.
        """
        columns = input.to_dense() if isinstance(input, Winners) else input
        check_tensor("input", columns)
        check_device("input", columns, "the memory", self.active)
        width = self.active.shape[0]
        if columns.dim() not in (1, 2) or columns.shape[-1] != width:
            raise ValueError(f"input must be ({width},) or (steps, {width}); got {tuple(columns.shape)}")
        steps = columns.bool().view(-1, width)
        bursts = advance(self._segments(), self.rules, steps, self.training)
        return (bursts / steps.count_nonzero(1).clamp_min_(1)).view(columns.shape[:-1])

    def reset(self) -> None:
        """Ends a sequence: the next step follows from nothing."""
        self.active.zero_()
        self.winners.zero_()

    def predictive_cells(self) -> Tensor:
        """bool `(columns, cells)`."""
        return predictive_cells(self._segments(), self.rules)

    def predicted_columns(self) -> Tensor:
        """bool `(columns,)`: those expected at the next step."""
        return self.predictive_cells().any(1)

    def _segments(self) -> Segments:
        return Segments(*[getattr(self, name) for name in Segments._fields])

    def _apply(self, fn: Any, recurse: bool = True) -> "TemporalMemory":
        """A cast of the model around it leaves the permanences in float32, which their small steps need."""
        return super()._apply(sparing(fn, lambda _: True), recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        cells, errors = len(self.lots), rest[-1]
        highest = {"presynaptic": cells, "owner": cells - 1, "lots": cells - 1, "permanence": 1}
        for name, high in highest.items():
            if (saved := state.get(prefix + name)) is not None and not ((saved >= 0) & (saved <= high)).all():
                return errors.append(f"{prefix}{name} must lie between 0 and {high}")
        if (saved := state.get(prefix + "counters")) is not None and (
            (saved < 0).any() or (saved.flatten()[1:] > len(self.owner)).any()
        ):
            return errors.append(f"{prefix}counters must be a clock, and at most {len(self.owner)} segments")
        super()._load_from_state_dict(state, prefix, *rest)
        forget_plans(self.presynaptic)  # inference tensors do not count writes

    def extra_repr(self) -> str:
        (columns, cells), (segments, synapses) = self.active.shape, self.presynaptic.shape
        return f"columns={columns}, cells={cells}, segments={segments}, synapses={synapses}"
