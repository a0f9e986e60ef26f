"""Modules that multiply by weights of their own, given linear layers to call instead."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn

Heirs = dict[nn.Parameter, list[nn.Parameter]]


class Split(nn.Module):
    """A mixin that a module takes on in place, so that it keeps its class, its hooks and its identity.

    `split` gives it plain `nn.Linear` layers over its weights' memory, which any swap can then take.
    """

    _mixin: type["Split"]
    _fused_class: type[nn.Module]

    @staticmethod
    def suits(module: Any) -> bool:
        """Whether the module computes what this mixin's `forward` does."""
        raise NotImplementedError

    def _layer_names(self) -> tuple[str, ...]:
        """Of the children that are its layers, or lists of them."""
        raise NotImplementedError

    def _make_layers(self) -> Heirs:
        """Returns the Parameters that had to be cut up, with their parts."""
        raise NotImplementedError

    def _fuse_layers(self) -> Heirs:
        """For layers that are dense. Returns the Parameters that were joined, each with the whole."""
        raise NotImplementedError

    @classmethod
    def split(cls, module: Any) -> Heirs:
        bases: tuple[type, type] = cls, type(module)
        module.__class__ = _mixed(*bases)
        return module._make_layers()

    def join(self) -> Heirs:
        heirs = self._fuse_layers()
        self.__class__ = self._fused_class  # type: ignore[assignment]
        return heirs

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class is made at run time, so pickle could not find it by name."""
        return _blank, (self._mixin, self._fused_class), self.__getstate__()


@cache
def _mixed(mixin: type, fused: type) -> Any:
    members = {"_mixin": mixin, "_fused_class": fused, "__module__": mixin.__module__}
    return type(fused.__name__, (mixin, fused), members)


def _blank(mixin: type, fused: type) -> Any:
    return object.__new__(_mixed(mixin, fused))


def linear_over(weight: nn.Parameter, bias: nn.Parameter | None, training: bool) -> nn.Linear:
    """Without the constructor, which would draw a weight."""
    layer = object.__new__(nn.Linear)
    nn.Module.__init__(layer)
    layer.out_features, layer.in_features = weight.shape
    layer.register_parameter("weight", weight)
    layer.register_parameter("bias", bias)
    return layer.train(training)


def are_plain(module: nn.Module, names: Iterable[str]) -> bool:
    """Whether these are the module's own floating-point Parameters, neither pruned, quantised nor sharded."""
    found = [module._parameters.get(name) for name in names]
    return all(type(each) is nn.Parameter and each.is_floating_point() for each in found)
