"""Keeps what a back end derives from index tensors for as long as they live unchanged."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from .torch_compat import version_of

Plan = TypeVar("Plan")


def plan_for(indices: tuple[Tensor, ...], build: Callable[..., Plan], *settings: Hashable) -> Plan:
    """`build(*indices, *settings)`, remembered until `indices[0]` is freed or an index tensor is written to.

    Plans hang on the storage of `indices[0]`: checkpointing and compiled code hand an op new tensors over the
    same storage, and an address may pass to another pattern. A plan must hold no view of that storage.
    """
    identity: tuple[Any, ...] = ()
    for index in indices:
        # A weak reference to a storage that has died equals no other.
        storage = weakref.ref(index.untyped_storage())
        identity += storage, index.data_ptr(), index.numel(), index.stride(), version_of(index)
    home = vars(identity[0]())
    kept = home.get("plans")
    if kept is None or kept[0] != identity:
        kept = home["plans"] = identity, {}
    key, plans = (build, settings), kept[1]
    if key not in plans:
        plans[key] = build(*indices, *settings)
    return plans[key]


def plans_of(index: Tensor) -> list[Any]:
    """Every plan that is kept under `index`, as the first of its index tensors."""
    return list(vars(index.untyped_storage()).get("plans", (None, {}))[1].values())


def forget_plans(index: Tensor) -> None:
    """For writes that torch does not count: through `.data`, by a collective, or to an inference tensor."""
    vars(index.untyped_storage()).pop("plans", None)
