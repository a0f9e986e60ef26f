"""The steps of a temporal memory. They change their arguments and have no gradient, so they are no `Op`."""

from importlib import import_module
from types import ModuleType

from torch import Tensor

from ...formats.segments import Rules, Segments
from ...runtime.backend import backend_module


def advance(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    """Takes a step on each row of the bool `columns`, and returns how many of each row burst, as int64."""
    return _backend(segments).advance(segments, rules, columns, learn)


def predictive_cells(segments: Segments, rules: Rules) -> Tensor:
    """bool `(columns, cells a column)`: the cells with an active segment."""
    return _backend(segments).predictive_cells(segments, rules)


def _backend(segments: Segments) -> ModuleType:
    return import_module(f"{__name__}.{backend_module(segments.permanence)}")
