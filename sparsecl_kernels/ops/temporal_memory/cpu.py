"""A temporal memory on the C++ kernels."""

from typing import Any

import torch
from torch import Tensor

from ...formats.segments import Rules, Segments
from ...runtime.extension import Kernels, kernels
from ...runtime.plans import plan_for


def _new_index(presynaptic: Tensor, owner: Tensor, extension: Kernels, shape: torch.Size) -> Any:
    return extension.segment_index(*presynaptic.shape, *shape)


def _index_of(segments: Segments) -> Any:
    """The kernels fill it at first use, and keep it in step with their own writes."""
    return plan_for((segments.presynaptic, segments.owner), _new_index, kernels(), segments.active.shape)


def advance(segments: Segments, rules: Rules, columns: Tensor, learn: bool) -> Tensor:
    bursts = columns.new_empty(len(columns), dtype=torch.int64)
    kernels().advance_memory(_index_of(segments), segments, rules, columns.contiguous(), learn, bursts)
    return bursts


def predictive_cells(segments: Segments, rules: Rules) -> Tensor:
    out = torch.zeros_like(segments.active)
    kernels().predictive_cells(_index_of(segments), segments, rules, out)
    return out
