"""Calls a model in another mode or with other tensors, and leaves it as it was."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from operator import attrgetter
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..ops.dense import quick_linear
from ..runtime.torch_compat import may_autocast

Model = TypeVar("Model", bound=nn.Module)

_turns: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # not on the model, which must pickle
os.register_at_fork(after_in_child=_turns.clear)


def turn_at(model: nn.Module) -> AbstractContextManager[Any]:
    """Threads take turns at a model, since a call puts its task's tensors in it."""
    return nullcontext() if torch.compiler.is_compiling() else _turns.setdefault(model, RLock())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, in which no statistic moves. Each module then gets its own mode back."""
    with turn_at(model):
        training = [module for module in _modules_of(model) if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def train_unfrozen(model: nn.Module) -> None:
    """Training mode, but for modules whose parameters are all frozen: their statistics stay frozen too."""
    model.train()
    for module in model.modules():
        if {each.requires_grad for each in module.parameters()} == {False}:
            module.eval()


def call_with(model: nn.Module, tensors: Mapping[str, Tensor], /, *inputs: Any, **named: Any) -> Any:
    """The model's own call, with these parameters and buffers in place of its own."""
    if not tensors:
        return model(*inputs, **named)
    if torch.compiler.is_compiling():
        return functional_call(model, dict(tensors), inputs, named)
    with substituted(model, tensors):
        return model(*inputs, **named)


@contextmanager
def substituted(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """As `functional_call` does, tied tensors too, in a fraction of its time.

    That also leaves the given tensors behind in a module that is registered twice, or derives its weight.
    """
    heirs = {id(attrgetter(name)(model)): tensor for name, tensor in tensors.items()}
    saved: list[Any] = []
    try:
        for module in _modules_of(model):
            tables: tuple[Any, ...] = module._parameters, module._buffers
            for table in tables:
                if table and not heirs.keys().isdisjoint(map(id, table.values())):
                    saved += (vars(module), dict(vars(module))), (table, dict(table))
                    table.update({key: heirs.get(id(own), own) for key, own in table.items()})
        yield
    finally:
        for table, entries in reversed(saved):
            table.update(entries)


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, without the names and generators that cost as much as a small model's call."""
    if torch.compiler.is_compiling():
        return list(model.modules())
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def quick_forward(module: Any, x: Tensor) -> Tensor:
    """The forward of the module's class. A plain linear layer's runs on the quickest of torch's libraries."""
    if type(module) is nn.Linear and not may_autocast():
        weight = module.weight
        if x.dtype is weight.dtype and x.shape[-1:] == weight.shape[1:] and x.is_cpu == weight.is_cpu:
            return quick_linear(x, weight, module.bias)
    return type(module).forward(module, x)


def copied(model: Model, instead: Mapping[Any, Any] = {}) -> Model:
    """A deep copy, in which the modules or tensors that are keys of `instead` give way to their values.

    `deepcopy` alone refuses a tensor with a graph, such as the `weight` that `torch.nn.utils.prune` derives.
    """
    held = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    ready = {id(each): each.detach().clone() for each in held if not each.is_leaf}
    return deepcopy(model, ready | {id(old): new for old, new in instead.items()})
