"""The steps of a temporal memory. They change their arguments and have no gradient, so they are no `Op`.

A GPU runs the reference: a step is a chain of small choices, each waiting on the last.
"""

from types import ModuleType

from torch import Tensor

from ...formats.segments import Rules, Segments
from ...runtime.backend import backend_module
from . import cpu, reference


def advance(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    """Takes a step on each row of the bool `columns`, and returns how many of each row burst, as int64."""
    return _backend(segments).advance(segments, rules, columns, learn)


def predictive_cells(segments: Segments, rules: Rules) -> Tensor:
    """bool `(columns, cells a column)`: the cells with an active segment."""
    return _backend(segments).predictive_cells(segments, rules)


def _backend(segments: Segments) -> ModuleType:
    return cpu if backend_module(segments.permanence) == "cpu" else reference
