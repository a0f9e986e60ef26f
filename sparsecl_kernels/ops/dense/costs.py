"""The work of a dense product, which is a stage of every op's dense route."""

from math import ceil

from ..machine import Machine
from ..routing import Work
from .libraries import is_worth_onednn

CACHED = 500_000  # elements

_AMX_GAIN = 4  # over vector dot products


def multiply_add_vectors(machine: Machine, samples: int, inputs: int, outputs: int) -> float:
    return samples * inputs * ceil(outputs / machine.lanes) / (_AMX_GAIN if machine.amx else 1)


def dense_work(machine: Machine, form: str, batch: int, rows: int, columns: int) -> Work:
    """`form` is "forward" or "transposed" for a `(rows, columns)` weight, or "outer" for its gradient."""
    weights, activations = rows * columns, batch * (rows + columns)
    sides = {"forward": (batch, columns, rows), "transposed": (batch, rows, columns)}
    samples, inputs, outputs = sides.get(form, (rows, batch, columns))
    vectors = multiply_add_vectors(machine, samples, inputs, outputs)
    large = is_worth_onednn(samples, inputs, outputs)
    on_slow_mkl = machine.slow_mkl and not large
    terms = {
        "call": 1,
        "large call": large,
        "weights": weights,
        "packed weights": weights * (batch > 1 and not large),
        "uncached weights": max(weights - CACHED, 0),
        "inputs": batch * columns,
        "outputs": batch * rows,
        "uncached activations": max(activations - CACHED, 0),
        "vectors": vectors * (not on_slow_mkl),
        "vectors on a slow MKL": vectors * on_slow_mkl,
    }
    return {f"dense {form}": terms}
