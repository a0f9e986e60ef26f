"""The CPU kernels that can serve a product under each sample's own mask, and the work of each."""

from enum import Enum, auto
from math import ceil

from ..dense.costs import CACHED, blocked_work, dense_work
from ..machine import Machine
from ..routing import Router, Work


class Kernel(Enum):
    BITS = auto()  # masks the weight in registers
    BLOCKED = auto()  # masks the weight as it is packed for each task
    DENSE = auto()  # masks a copy of the weight for each task


BITS, BLOCKED, DENSE = Kernel


@Router
def multitask_linear(
    machine: Machine, batch: int, outputs: int, inputs: int, tasks: int, transposed: bool
) -> dict[Kernel, Work]:
    """`outputs` and `inputs` are the weight's shape, whichever way the product reads it."""
    form = "transposed" if transposed else "forward"
    weights, vectors = inputs * outputs, outputs * ceil(inputs / machine.lanes)
    copying: dict[str, float] = {"call": 1, "weights": weights, "uncached weights": max(weights - CACHED, 0)}
    each = dense_work(machine, form, ceil(batch / tasks), outputs, inputs) | {"masked copy": copying}
    copies = {
        stage: {term: tasks * amount for term, amount in terms.items()} for stage, terms in each.items()
    }
    if tasks > 1:
        copies["grouping by task"] = {"call": 1, "tasks": tasks, "activations": batch * (inputs + outputs)}
    routes = {BLOCKED: blocked_work(machine, form, batch, outputs, inputs, tasks), DENSE: copies}
    masking = copying | {
        "vectors": batch * vectors,
        "task vectors": tasks * vectors,
        "inputs": batch * inputs,
        "outputs": batch * outputs,
    }
    return routes if transposed else routes | {BITS: {"multitask": masking}}
