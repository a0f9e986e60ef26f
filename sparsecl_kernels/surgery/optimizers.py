"""Lets an optimiser that was made before a swap carry on after it."""

import gc
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..runtime.torch_compat import tree_leaves
from .layers import relaid, stored

Carry = Callable[[Tensor], Tensor]


def hand_over(successors: Mapping[nn.Module, nn.Module], *, with_state: bool) -> None:
    """Puts the new layers' parameters where the old ones' are, in every optimiser.

    `with_state`, gradients and the optimisers' state follow their weights. The old parameters are left whole,
    since the caller may still hold them.
    """
    heirs: dict[Tensor, tuple[Tensor, Carry]] = {}
    for old, new in successors.items():
        carries: dict[str, Carry] = {"weight": partial(relaid, old=old, new=new), "bias": Tensor.clone}
        for name, carry in carries.items():
            if (before := stored(old, name)) is not (after := stored(new, name)):
                heirs[before] = after, carry
                if with_state and before.grad is not None:
                    after.grad = carry(before.grad.detach())
    for optimizer in _optimizers() if heirs else ():
        for group in optimizer.param_groups:
            for place, before in enumerate(group["params"]):
                if before in heirs:
                    group["params"][place], carry = heirs[before]
                    state = optimizer.state.pop(before, None)
                    if with_state and state and _is_elementwise(state, before):
                        optimizer.state[group["params"][place]] = {
                            key: carry(entry) if _is_array(entry) else entry for key, entry in state.items()
                        }


def _optimizers() -> Iterator[Optimizer]:
    """Only the garbage collector can find them. Those that wrap another have no groups of their own."""
    return (
        each
        for each in gc.get_objects()
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each)
    )


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dim() > 0


def _is_elementwise(state: dict[str, Any], parameter: Tensor) -> bool:
    """Factored or quantised state cannot follow single weights, and starts afresh."""
    return all(
        entry.shape == parameter.shape and entry.is_floating_point()
        if _is_array(entry)
        else not any(map(_is_array, tree_leaves(entry)))
        for entry in state.values()
    )
