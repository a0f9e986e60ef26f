"""Lets `AveragedModel` average the weights of these layers, and copy their patterns, masks and seeds."""

from functools import partial

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from .patterned import PatternedLayer
from .sparse import SparseLayer


def _join_average(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """With `use_buffers`, it would take indices and bits through floats, and it has no way to spare some."""
    if isinstance(parent, AveragedModel) and module is not None and _structured(module):
        vars(parent)["update_parameters"] = partial(_update, parent)


def _structured(model: nn.Module) -> list[PatternedLayer]:
    return [module for module in model.modules() if isinstance(module, PatternedLayer)]


def _update(average: AveragedModel, model: nn.Module) -> None:
    pairs = list(zip(_structured(average.module), _structured(model), strict=True))
    for mine, theirs in pairs:
        if isinstance(mine, SparseLayer) and isinstance(theirs, SparseLayer):
            _rewire_alike(mine, theirs)
        _copy_structure(mine, theirs)  # so that torch writes to tensors that nothing else holds
    type(average).update_parameters(average, model)
    if average.use_buffers:
        for mine, theirs in pairs:
            _copy_structure(mine, theirs)


def _rewire_alike(mine: SparseLayer, theirs: SparseLayer) -> None:
    """So that each value is averaged with that of the same weight. A new weight has been zero so far."""
    pattern = theirs.pattern.to(mine.col.device)
    if not (mine.crow.equal(pattern.crow) and mine.col.equal(pattern.col)):
        old, new = mine.pattern.positions(), pattern.positions()
        mine.rewire_(torch.isin(old, new), pattern.indices()[:, ~torch.isin(new, old)])


def _copy_structure(mine: PatternedLayer, theirs: PatternedLayer) -> None:
    for name in mine._STRUCTURE:
        own, given = getattr(mine, name), getattr(theirs, name)
        if own is not None and given is not None:
            setattr(mine, name, given.to(own, copy=True))


nn.modules.module.register_module_module_registration_hook(_join_average)
