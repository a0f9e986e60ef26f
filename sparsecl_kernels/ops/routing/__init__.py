"""Choosing among an op's CPU kernels, or routes.

An op counts the work of each route, and measured costs turn the counts into times. The choice depends only on
sizes, threads and the kind of CPU, never on a timing or on what is planned, so calls repeat bit for bit.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ...runtime.extension import Kernels
from ..machine import machine_of
from .table import Work as Work
from .table import cost_table

Route = TypeVar("Route", bound=Enum)

_routers: list["Router[Any]"] = []
_interceptors: list[Callable[..., Any]] = []


class Router(Generic[Route]):
    """Decorates `routes(machine, *sizes)`, which gives the work of each route that can serve a call."""

    def __init__(self, routes: Callable[..., dict[Route, Work]]) -> None:
        self.routes = routes
        self._remembered = lru_cache(maxsize=4096)(self._cheapest)
        self._bind()
        _routers.append(self)

    def _bind(self) -> None:
        """With nothing to intercept it, `choose` is one look-up and runs no Python."""
        choose: Callable[..., Route] = self._remembered
        for decide in _interceptors:
            choose = partial(decide, self, choose)
        self.choose = choose

    def estimates(
        self, extension: Kernels, threads: int, dtype: torch.dtype, *sizes: Any
    ) -> dict[Route, float]:
        """The seconds of each route. `choose` takes the same arguments."""
        machine, table = machine_of(extension, dtype), cost_table(extension)
        routes = self.routes(machine, *sizes)
        return {route: table.seconds(work, machine, threads) for route, work in routes.items()}

    def _cheapest(self, *call: Any) -> Route:
        estimates = self.estimates(*call)
        return min(estimates, key=estimates.__getitem__)


@contextmanager
def _intercepted(decide: Callable[..., Enum]) -> Iterator[None]:
    """Has `decide(router, choose, *call)` answer for every router's `choose`."""
    _interceptors.append(decide)
    try:
        for router in _routers:
            router._bind()
        yield
    finally:
        _interceptors.remove(decide)
        for router in _routers:
            router._bind()


@contextmanager
def forcing(*routes: Enum) -> Iterator[None]:
    """Sends each call to the first of `routes` that can serve it, if any can."""

    @lru_cache
    def decide(router: Router[Any], choose: Callable[..., Enum], *call: Any) -> Enum:
        able = router.routes(machine_of(call[0], call[2]), *call[3:])
        return next((route for route in routes if route in able), None) or choose(*call)

    with _intercepted(decide):
        yield


class RouteChoice(NamedTuple):
    """The `route` that a call of `op` took, and the `seconds` that each route was expected to take."""

    op: str
    route: str
    sizes: dict[str, Any]
    seconds: dict[str, float]


@contextmanager
def trace_routes() -> Iterator[list[RouteChoice]]:
    """Lists the CPU kernel that each sparse, masked, supermask or winners product in the process takes.

    Each item has the `op`, its `route`, the `sizes` that decided it, and the `seconds` that each route was
    expected to take.

        with sk.trace_routes() as choices:
            layer(x)
        print(choices[0].route)  # "tiled"
    """
    choices = []

    def decide(router: Router[Any], choose: Callable[..., Enum], *call: Any) -> Enum:
        route, names = choose(*call), list(inspect.signature(router.routes).parameters)
        sizes = dict(zip(["threads", "dtype", *names[1:]], call[1:], strict=True))
        seconds = {each.name.lower(): estimate for each, estimate in router.estimates(*call).items()}
        choices.append(RouteChoice(router.routes.__name__, route.name.lower(), sizes, seconds))
        return route

    with _intercepted(decide):
        yield choices
