"""Gives attention and fused experts linear layers, for as long as one of those is swapped."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..interop.optimizers import bequeath
from ..nn.attention import SplitAttention
from ..nn.experts import SplitExperts
from ..nn.parts import mode_of
from ..nn.split import Heirs, Split
from .kinds import is_dense

_MIXINS = SplitAttention, SplitExperts


class _Fused(NamedTuple):
    """A module as it was before it was split."""

    cls: type
    attributes: dict[str, Any]
    heirs: Heirs


@contextmanager
def splitting(model: nn.Module, keeping: Container[nn.Module] = ()) -> Iterator[None]:
    """Splits every module that can be. Afterwards, those with no swapped layer are fused again.

    One that was split here comes back exactly as it was. One with a layer in `keeping` stays split.
    """
    with mode_of(model):
        before = {module: _split(module, mixin) for module, mixin in _splittable(model).items()}
    try:
        yield
    finally:
        with mode_of(model), torch.no_grad():
            for module in [each for each in model.modules() if isinstance(each, Split)]:
                is_left = is_dense if module in before else _is_plain
                is_needed = any(each in keeping or not is_left(each) for each in _layers(module))
                if is_needed and module in before:
                    _settle(before[module].heirs)
                elif module in before:
                    _restore(module, before[module])
                elif not is_needed:
                    bequeath(module.join())


def _splittable(model: nn.Module) -> dict[nn.Module, type[Split]]:
    """Not one that shares a weight, or whose weights a PEFT wrapper changes for the length of each call."""
    holders = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    wrapped = {module for name, module in model.named_modules() if name.endswith(".base_layer")}
    return {
        module: mixin
        for module in model.modules()
        if not (isinstance(module, Split) or module in wrapped or "forward" in vars(module))
        for mixin in _MIXINS
        if mixin.suits(module) and all(holders[each] == 1 for each in module.parameters(recurse=False))
    }


def _split(module: nn.Module, mixin: type[Split]) -> _Fused:
    cls, attributes = type(module), dict(vars(module))
    module._parameters, module._modules = dict(module._parameters), dict(module._modules)
    return _Fused(cls, attributes, mixin.split(module))


def _restore(module: nn.Module, fused: _Fused) -> None:
    module.__class__ = fused.cls
    vars(module).clear()
    vars(module).update(fused.attributes)


def _settle(heirs: Heirs) -> None:
    """Each part gets memory of its own, so that the whole is freed."""
    for parts in heirs.values():
        for part in parts:
            part.data = part.data.clone(memory_format=torch.contiguous_format)
    bequeath(heirs)


def _layers(module: Any) -> Iterator[nn.Module]:
    for name in module._layer_names():
        child = module._modules[name]
        yield from child if isinstance(child, nn.ModuleList) else [child]


def _is_plain(layer: nn.Module) -> bool:
    """Whether the fused module would do what it does. It may have been swapped, wrapped or pruned."""
    return is_dense(layer) and not layer._modules and "weight" in layer._parameters
