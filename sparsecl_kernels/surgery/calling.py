"""Calls a model in another mode or with other tensors, and leaves it as it was."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.func import functional_call

_turns: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # not on the model, which must pickle
os.register_at_fork(after_in_child=_turns.clear)


def turn_at(model: nn.Module) -> AbstractContextManager[Any]:
    """Threads take turns at a model, since a call puts its task's tensors in it."""
    return nullcontext() if torch.compiler.is_compiling() else _turns.setdefault(model, RLock())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, in which no statistic moves. Each module then gets its own mode back."""
    with turn_at(model):
        training = [module for module in model.modules() if module.training]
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


def call_with(model: nn.Module, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
    """`model(x)` with these tensors in place of its own."""
    tied = not all(name.endswith("mask_words") for name in tensors)  # looking for ties is slow
    # torch leaves the given tensors behind in a module that is registered twice, or derives its weight.
    modules = model.modules() if tied and not torch.compiler.is_compiling() else ()
    saved: list[Any] = [
        (table, dict(table)) for each in modules for table in (vars(each), each._parameters, each._buffers)
    ]
    try:
        return functional_call(model, tensors, (x,), tie_weights=tied)
    finally:
        for table, entries in saved:
            table.update(entries)
