"""Makes a model Bayesian in one call."""

from typing import Any

from torch import nn

from ..nn.bayesian import RHO_INIT, BayesianConv2d, BayesianLinear
from ..nn.parts import mode_of
from ..ops.gaussian import PRIOR, Prior
from ..surgery.calling import Model
from ..surgery.conversion import convert_, convertible
from ..surgery.tree import Filter


def bayesian_(
    model: Model, *, prior: Prior = PRIOR, rho_init: float = RHO_INIT, filter_fn: Filter | None = None
) -> Model:
    """Swaps `Linear` and `Conv2d` layers for Bayesian ones whose means are their weights, in place.

    `filter_fn(layer, name)` chooses among them. The parameters are new, so make the optimiser afterwards.

    >>> model = sk.methods.bayesian_(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()))
    >>> out, divergence = sk.with_divergence(model, torch.randn(2, 3, 10, 10))
    """
    successors: dict[Any, nn.Module] = {}
    layers = convertible(model, filter_fn, "bayesian_")
    with mode_of(model):
        for layer in layers.values():
            kind = BayesianLinear if isinstance(layer, nn.Linear) else BayesianConv2d
            successors[layer] = kind.from_dense(layer, prior=prior, rho_init=rho_init)
    return convert_(model, successors)
