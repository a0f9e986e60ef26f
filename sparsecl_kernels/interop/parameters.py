"""A Parameter outlives swaps and rewiring. Whoever keeps a number for each of its entries follows them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .layouts import Layout, relaid

Carry = Callable[[Tensor], Tensor]


class Move(NamedTuple):
    """`carry` takes a tensor in the `old` layout to the `new`. A `loaded` layout came from a checkpoint."""

    old: Layout
    new: Layout
    carry: Carry
    loaded: bool

    @classmethod
    def between(cls, old: Layout, new: Layout, *, loaded: bool = False) -> "Move":
        return cls(old, new, partial(relaid, old=old, new=new), loaded)


class Follower(Protocol):
    def entries_moved(self, moves: Mapping[Tensor, Move]) -> None:
        """Called once the layers hold their parameters in the new layouts."""


followers: WeakSet[Follower] = WeakSet()
layers: WeakSet[Any] = (
    WeakSet()
)  # each has `_stored()`, its `_layout`, and the `_dense_layout` that it stands in for


@torch.no_grad()
def relay_(parameter: nn.Parameter, data: Tensor, move: Move) -> None:
    """Gives `parameter` the `data` of a new layout, and carries its gradient. Call `announce` afterwards."""
    grad = None if parameter.grad is None or move.loaded else move.carry(parameter.grad)
    parameter.grad = None
    if data.shape != parameter.shape:
        _retire_accumulator(parameter)
    parameter.data = data.detach()
    parameter.grad = grad


def announce(moves: Mapping[Tensor, Move]) -> None:
    for follower in list(followers):
        follower.entries_moved(moves)


def _retire_accumulator(parameter: nn.Parameter) -> None:
    """A graph that is still alive would give the parameter a gradient of its old shape."""
    if parameter.requires_grad and not parameter.is_inference():
        get_gradient_edge(parameter).node.register_prehook(_refuse)
    # Autograd forgets the old shape only when the dtype changes. `swap_tensors` refuses after a compile.
    parameter.data = parameter.new_empty(0, dtype=torch.complex64)


def _refuse(grads: Any) -> None:
    raise RuntimeError(
        "a layer was swapped or rewired between the forward and the backward pass; do it after the backward"
    )
