"""Keeps what a back end derives from index tensors for as long as they live unchanged."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from .torch_compat import version_of

Plan = TypeVar("Plan")

# By address, since checkpointing and compiled code hand an op new tensors over the same memory.
_plans: dict[int, tuple[tuple[Any, ...], dict[Hashable, Any]]] = {}


def plan_for(indices: tuple[Tensor, ...], build: Callable[..., Plan], *settings: Hashable) -> Plan:
    """`build(*indices, *settings)`, remembered until an index tensor is freed or written to.

    A plan must hold no view of `indices[0]`, or neither would ever be freed.
    """
    fingerprint: tuple[Any, ...] = ()
    for index in indices:
        fingerprint += (
            index.data_ptr(),
            index.numel(),
            index.stride(),
            version_of(index),
        )
    address = fingerprint[0]
    if not address:
        return build(*indices, *settings)
    kept = _plans.get(address)
    if kept is None or kept[0] != fingerprint:
        watched = kept is not None and kept[0][::4] == fingerprint[::4]  # the same memory, written to
        for index in () if watched else indices:
            weakref.finalize(index.untyped_storage(), _plans.pop, address, None).atexit = False
        kept = _plans[address] = fingerprint, {}
    key, plans = (build, settings), kept[1]
    if key not in plans:
        plans[key] = build(*indices, *settings)
    return plans[key]


def plans_of(index: Tensor) -> list[Any]:
    """Every plan that is kept under `index`, as the first of its index tensors."""
    return list(_plans.get(index.data_ptr(), (None, {}))[1].values())


def forget_plans(index: Tensor) -> None:
    """For writes that torch does not count: through `.data`, or by a collective."""
    _plans.pop(index.data_ptr(), None)
