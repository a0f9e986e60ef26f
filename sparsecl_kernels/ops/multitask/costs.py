"""The CPU kernels that can serve a product under each sample's own mask, and the work of each."""

from enum import Enum, auto
from math import ceil

from ..dense.costs import CACHED, dense_work
from ..machine import Machine
from ..routing import Router, Work


class Kernel(Enum):
    BITS = auto()  # masks the weight in registers
    DENSE = auto()  # masks a copy of the weight for each task, and torch multiplies


@Router
def multitask_linear(
    machine: Machine, batch: int, inputs: int, outputs: int, tasks: int
) -> dict[Kernel, Work]:
    weights, vectors = inputs * outputs, outputs * ceil(inputs / machine.lanes)
    copying: dict[str, float] = {"call": 1, "weights": weights, "uncached weights": max(weights - CACHED, 0)}
    each = dense_work(machine, "forward", ceil(batch / tasks), outputs, inputs) | {"masked copy": copying}
    copies = {
        stage: {term: tasks * amount for term, amount in terms.items()} for stage, terms in each.items()
    }
    if tasks > 1:
        copies["grouping by task"] = {"call": 1, "tasks": tasks, "activations": batch * (inputs + outputs)}
    masking = copying | {
        "vectors": batch * vectors,
        "task vectors": tasks * vectors,
        "inputs": batch * inputs,
        "outputs": batch * outputs,
    }
    return {Kernel.BITS: {"multitask": masking}, Kernel.DENSE: copies}
