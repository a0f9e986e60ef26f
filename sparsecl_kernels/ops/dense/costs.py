"""The work of a dense product, which is a stage of every op's dense route."""

from math import ceil

from ..machine import Machine
from ..routing import Work
from .quickest import LARGEST_BLOCKED_PRODUCT

CACHED = 500_000  # elements

_AMX_GAIN = 4  # over vector dot products


def multiply_add_vectors(machine: Machine, samples: int, inputs: int, outputs: int) -> float:
    return samples * inputs * ceil(outputs / machine.lanes) / (_AMX_GAIN if machine.amx else 1)


def _sides(form: str, batch: int, rows: int, columns: int) -> tuple[int, int, int]:
    """The samples, inputs and outputs of the matrix product."""
    sides = {"forward": (batch, columns, rows), "transposed": (batch, rows, columns)}
    return sides.get(form, (rows, batch, columns))


def dense_work(machine: Machine, form: str, batch: int, rows: int, columns: int) -> Work:
    """`form` is "forward" or "transposed" for a `(rows, columns)` weight, or "outer" for its gradient."""
    weights, activations = rows * columns, batch * (rows + columns)
    samples, inputs, outputs = _sides(form, batch, rows, columns)
    vectors = multiply_add_vectors(machine, samples, inputs, outputs)
    large = samples * inputs * outputs >= LARGEST_BLOCKED_PRODUCT
    terms = {
        "call": 1,
        "large call": large,
        "weights": weights,
        "packed weights": weights * (batch > 1 and not large),
        "uncached weights": max(weights - CACHED, 0),
        "inputs": batch * columns,
        "outputs": batch * rows,
        "uncached activations": max(activations - CACHED, 0),
        "vectors": vectors,
    }
    return {f"dense {form}": terms}


def blocked_work(
    machine: Machine, form: str, batch: int, rows: int, columns: int, masks: int = 1, stored: str = "dense"
) -> Work:
    """The same on the blocked kernel, with the samples shared among some masks.

    Packing costs differ for a weight that is `stored` as "dense", "values" or "bits".
    """
    samples, inputs, outputs = _sides(form, batch, rows, columns)
    vectors, weights = ceil(outputs / machine.lanes), rows * columns
    terms: dict[str, float] = {
        "call": 1,
        "masks": masks,
        "weights": weights * masks,
        "uncached weights": max(weights - CACHED, 0) * masks,
        "lines": (rows + columns) * masks,
        "inputs": batch * columns,
        "outputs": batch * rows,
        "uncached activations": max(batch * (rows + columns) - CACHED, 0),
        "vectors": samples * inputs * vectors,
        "broadcasts": samples * inputs,
    }
    return {f"blocked {form} from {stored}": terms}
