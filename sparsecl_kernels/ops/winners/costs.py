"""The CPU kernels that can serve a product with sparse activations, and the work of each."""

from enum import Enum, auto
from math import ceil

from ..dense.costs import CACHED, dense_work
from ..machine import Machine
from ..routing import Router, Work

# `winners @ W`, and its gradients for the winners' values and for `W`.
PRODUCT, DOTS, OUTER = "product", "dots", "outer"

_DENSE_FORMS = {PRODUCT: "transposed", DOTS: "forward", OUTER: "outer"}
_REGISTER_VECTORS = 16
_SPREAD_VECTORS, _SPREAD_SUMS = 8, 1 << 17


class Kernel(Enum):
    GATHERED = auto()  # visits only the winners' rows of the weight
    DENSE = auto()  # a dense product, on whole rows of activations


GATHERED, DENSE = Kernel


@Router
def winners_linear(
    machine: Machine, product: str, batch: int, k: int, units: int, features: int
) -> dict[Kernel, Work]:
    winners, vectors, weights = batch * k, ceil(features / machine.lanes), units * features
    # Short rows are added straight to their units' sums.
    spread = vectors <= _SPREAD_VECTORS and units * vectors * machine.lanes <= _SPREAD_SUMS
    gathering = {
        "call": 1,
        "winners": winners,
        "winner vectors": winners * vectors,
        "first vectors": winners * min(vectors, _REGISTER_VECTORS),
        "uncached winner vectors": winners * vectors * max(1 - CACHED / max(weights, 1), 0),
        "activations": batch * features,
        "rows": batch,
        "units": units,
        "units that win": min(units, winners),
        "weights": weights * (product == OUTER),
        "sorted winners": winners * (product == OUTER and not spread),
    }
    routes = {GATHERED: {f"gathered {product}": gathering}}
    if features > (product == OUTER):
        rows: dict[str, float] = {"call": 1, "winners": winners, "activations": batch * units}
        dense = dense_work(machine, _DENSE_FORMS[product], batch, units, features)
        routes[DENSE] = dense | {f"whole rows {product}": rows}
    return routes
