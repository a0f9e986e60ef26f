"""Removing whole units from the two layers that they join."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from ...surgery.kinds import is_dense
from ...surgery.tree import obstacles

NORMS = nn.BatchNorm1d, nn.BatchNorm2d
_ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Tanh, nn.Sigmoid
_POOLS = nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d


@dataclass(frozen=True)
class Link:
    """Two dense layers, with only modules between them that treat each unit on its own."""

    source: Any
    between: tuple[Any, ...]
    target: Any

    @property
    def norms(self) -> list[Any]:
        return [module for module in self.between if isinstance(module, NORMS)]

    def dead_units(self) -> Tensor:
        """Those that nothing reads, or that are constant and can be removed with no change to the output."""
        constant = ~self.source.weight.flatten(1).any(1)
        if not self._absorbs_constants():
            constant &= self._resting_values() == 0
        return constant | ~self._read_weights().any(2).any(0)

    @torch.no_grad()
    def narrow_(self, keep: Tensor) -> None:
        """Removes the other units. The target's bias, where it can, takes over what they give at rest."""
        weights = self._read_weights()
        if self._absorbs_constants():
            self.target.bias += weights.sum(2) @ self._resting_values().masked_fill(keep, 0).to(weights.dtype)
        _assign(
            self.target, "weight", weights[:, keep].reshape(len(weights), -1, *self.target.weight.shape[2:])
        )
        for module in self.source, *self.norms:
            for name in "weight", "bias", "running_mean", "running_var":
                if getattr(module, name, None) is not None:
                    _assign(module, name, getattr(module, name)[keep])
        for norm in self.norms:
            norm.num_features = len(self.source.weight)
        for layer in self.source, self.target:
            sides = "channels" if isinstance(layer, nn.Conv2d) else "features"
            vars(layer).update({f"out_{sides}": layer.weight.shape[0], f"in_{sides}": layer.weight.shape[1]})

    def _read_weights(self) -> Tensor:
        """The target's weight as `(out, units, positions)`."""
        return self.target.weight.reshape(len(self.target.weight), len(self.source.weight), -1)

    def _absorbs_constants(self) -> bool:
        """Zero padding makes a constant channel count for less at the border."""
        unpadded = getattr(self.target, "padding", "valid") in ("valid", (0, 0))
        return self.target.bias is not None and unpadded

    @torch.no_grad()
    def _resting_values(self) -> Tensor:
        """What the target gets from each unit, in evaluation, if the unit's weights are all zero."""
        weight, bias = self.source.weight, self.source.bias
        values = (weight.new_zeros(len(weight)) if bias is None else bias.clone())[None]
        for module in self.between:
            if isinstance(module, NORMS):
                statistics = module.running_mean, module.running_var
                values = batch_norm(values, *statistics, module.weight, module.bias, eps=module.eps)
            elif isinstance(module, _ACTIVATIONS):
                values = module.forward(values)
        return values[0]


def links(model: nn.Module) -> Iterator[Link]:
    """Those within the model's `nn.Sequential`s, nested or not: elsewhere the flow of data is unknown."""
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    stuck = obstacles(model)
    for chain in _chains(model):
        places = [place for place, module in enumerate(chain) if is_dense(module)]
        for first, last in pairwise(places):
            link = Link(chain[first], tuple(chain[first + 1 : last]), chain[last])
            changed = link.source, link.target, *link.norms
            if all(uses[each] == 1 and each not in stuck for each in changed) and _keeps_units_apart(link):
                yield link


def _chains(module: nn.Module) -> Iterator[list[nn.Module]]:
    chain = in_order(module)
    yield chain
    for step in chain:
        for child in step.children():
            yield from _chains(child)


def in_order(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [step for child in module for step in in_order(child)]
    return [module]


def _keeps_units_apart(link: Link) -> bool:
    in_images = isinstance(link.source, nn.Conv2d)
    for module in link.between:
        kind = type(module)
        if kind is nn.Flatten and in_images and (module.start_dim, module.end_dim) == (1, -1):
            in_images = False
        elif kind in NORMS:
            if module.num_features != len(link.source.weight) or not module.track_running_stats:
                return False
        elif kind in _POOLS:
            if not in_images or (kind is nn.AvgPool2d and (module.padding or module.divisor_override)):
                return False
        elif kind not in (*_ACTIVATIONS, nn.Identity, nn.Dropout, nn.Dropout2d):
            return False
    plain = all(getattr(layer, "groups", 1) == 1 for layer in (link.source, link.target))
    return plain and in_images == isinstance(link.target, nn.Conv2d)


def _assign(module: nn.Module, name: str, value: Tensor) -> None:
    old = getattr(module, name)
    setattr(module, name, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value)


def remove_dead_units_(model: nn.Module) -> None:
    """Until none is left, since removing one can kill others. A layer's last unit stays."""
    joined, narrowed = list(links(model)), True
    while narrowed:
        narrowed = False
        for link in joined:
            dead = link.dead_units()
            if dead.any() and not dead.all():
                link.narrow_(~dead)
                narrowed = True
