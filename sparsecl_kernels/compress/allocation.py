"""Shares a number of weights out among layers, so that the damage to the model's output is least."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from .solver import LeastSquares, Moments
from .structures import Structure, project

Key = TypeVar("Key")

_SAMPLED_OUTPUTS = 48
_MULTIPLES = (1 / 8, 1 / 2, 1, 2, 4)  # of the mean density, at which a layer's damage is measured
_STEPS = 256


def trial_densities(density: float, structure: Structure) -> list[float]:
    densest = 0.5 if structure == "2:4" else 0.95
    return sorted({min(density * multiple, densest) for multiple in _MULTIPLES})


def damages(
    moments: Moments, weight: Tensor, sensitivity: Tensor, densities: list[float], structure: Structure
) -> list[float]:
    """The loss from pruning one layer alone to each density, found by pruning a sample of its outputs."""
    groups, outputs, _ = weight.shape
    height = structure[0] if isinstance(structure, tuple) else 1
    stride = max(1, outputs // max(_SAMPLED_OUTPUTS, height))
    sample = (torch.arange(outputs, device=weight.device) // height % stride == 0).nonzero()[:, 0]
    repeated = sample.repeat(len(densities))
    worth = sensitivity.view(groups, outputs, 1)[:, sample]

    def projection(stacked: Tensor, done: float) -> Tensor:
        masks = [
            project([(part * worth.sqrt()).flatten(0, 1)], 1 - done * (1 - density), structure)[0].view_as(
                part
            )
            for part, density in zip(stacked.chunk(len(densities), 1), densities, strict=True)
        ]
        return torch.cat(masks, 1)

    moments.cross = moments.cross[:, repeated]
    problem = LeastSquares(moments, weight[:, repeated])
    errors = problem.errors(problem.solve(projection)[1]).view(groups, len(densities), -1)
    return (
        (errors * worth.mT).sum((0, 2)) * (sensitivity.mean() / worth.mean()) * outputs / len(sample)
    ).tolist()


def allocate(
    curves: Mapping[Key, list[float]],
    sizes: Mapping[Key, int],
    densities: list[float],
    density: float,
    densest: float,
) -> dict[Key, float]:
    """Densities with the mean `density`, from each layer's damage at `densities`.

    Every layer starts at the lowest, and weights go a step at a time to where they save most damage each.
    """
    lowest = densities[0]
    grid = torch.logspace(math.log10(lowest), math.log10(densest), _STEPS + 1, dtype=torch.float64)
    counts = torch.tensor([sizes[key] for key in curves], dtype=torch.float64)
    costs = counts[:, None] * grid.diff()
    savings = torch.stack([-_interpolated(grid, densities, curve).diff() for curve in curves.values()])
    # A layer takes its steps in order, so none may look better than the one before.
    order = (savings / costs).cummin(1).values.T.flatten().argsort(descending=True, stable=True)
    costs = costs.T.flatten()[order]
    left = (density - lowest) * counts.sum() - (costs.cumsum(0) - costs)
    given = torch.zeros_like(counts).index_add_(0, order % len(counts), left.clamp_min(0).minimum(costs))
    return dict(zip(curves, (lowest + given / counts).clamp_max(densest).tolist(), strict=True))


def _interpolated(grid: Tensor, densities: list[float], curve: list[float]) -> Tensor:
    """Damage is near a power of the density at first, and falls to 0 as the cube of what is pruned."""
    known = torch.tensor(densities, dtype=grid.dtype)
    logs = (torch.tensor(curve, dtype=grid.dtype).clamp_min(1e-30) / (1 - known) ** 3).log()
    upper = torch.searchsorted(known, grid).clamp(1, len(known) - 1)
    along = (grid / known[upper - 1]).log() / (known[upper] / known[upper - 1]).log()
    return logs[upper - 1].lerp(logs[upper], along).exp() * (1 - grid).clamp_min(0) ** 3
