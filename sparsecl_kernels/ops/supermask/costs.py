"""The CPU kernels that can serve a product with a signed matrix, and the work of each."""

from enum import Enum, auto
from math import ceil

from ...runtime.bits import WORD_BITS, word_count
from ..dense.costs import CACHED, blocked_work, dense_work
from ..machine import Machine
from ..routing import Router, Work

_FEW_SAMPLES = 64


class Kernel(Enum):
    FEW_SAMPLES = auto()
    MANY_SAMPLES = auto()
    BLOCKED = auto()
    DENSE = auto()


@Router
def signed_linear(
    machine: Machine, batch: int, inputs: int, outputs: int, transposed: bool
) -> dict[Kernel, Work]:
    """`inputs` and `outputs` are the product's, whichever way it reads the matrix."""
    form, shape = ("transposed", (inputs, outputs)) if transposed else ("forward", (outputs, inputs))
    words, groups, weights = word_count(inputs), ceil(outputs / machine.lanes), inputs * outputs
    tiles = ceil(groups / WORD_BITS)

    def terms(samples: int) -> dict[str, float]:
        return {
            "call": 1,
            "words": groups * words,
            "tile words": tiles * words,
            "sample words": samples * groups * words,
            "sample tiles": samples * tiles * inputs,
            "inputs": samples * inputs,
            "outputs": samples * outputs,
        }

    rebuilding: dict[str, float] = {
        "call": 1,
        "weights": weights,
        "uncached weights": max(weights - CACHED, 0),
    }
    routes = {
        Kernel.MANY_SAMPLES: {f"signed batch {form}": terms(ceil(batch / machine.lanes) * machine.lanes)},
        Kernel.BLOCKED: blocked_work(machine, form, batch, *shape, stored="bits"),
        Kernel.DENSE: dense_work(machine, form, batch, *shape) | {"signed weight": rebuilding},
    }
    if batch <= _FEW_SAMPLES:
        routes[Kernel.FEW_SAMPLES] = {f"signed samples {form}": terms(batch)}
    return routes
