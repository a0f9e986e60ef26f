"""One linear layer, sparse against dense, across densities."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from ..baselines.models import PackedLinear, QuickLinear
from ..nn.sparse import SparseLinear
from ..profiling.profile import held_bytes
from ..runtime.memory import machine_bytes
from ..runtime.units import format_bytes
from .case import Case, Race, Result, assert_matches

DENSITIES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)
BATCHES = (1, 4, 16, 64, 256, 1024)
# Both layers, their gradients, the int64 indices of a full pattern, and the float64 copies that are compared.
_BYTES_AN_ELEMENT = 48


@dataclass(frozen=True)
class Workload:
    """A call of a layer; with `train`, the gradients of its input and parameters too."""

    in_features: int
    out_features: int
    batch: int
    train: bool
    dtype: torch.dtype = torch.float32

    def densities(self) -> list[float]:
        """Those nearest to `DENSITIES` that rows of this width can have."""
        return sorted({max(1, round(each * self.in_features)) / self.in_features for each in DENSITIES})

    def check_fits(self, device: torch.device) -> None:
        """Refuses sizes at which the process would be killed for want of memory."""
        weights, rows = (
            self.in_features * self.out_features,
            self.batch * (self.in_features + self.out_features),
        )
        needed = _BYTES_AN_ELEMENT * (weights + rows)
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
        else:
            total = machine_bytes()
        if needed > total:
            raise ValueError(
                f"{self} needs about {format_bytes(needed)}, and {device} has {format_bytes(total)}"
            )

    def case(self, density: float) -> Case:
        return Case("density", f"{density:.3g}", partial(self._race, density))

    def _race(self, density: float, device: torch.device) -> Race:
        sparse = SparseLinear(
            self.in_features, self.out_features, density=density, device=device, dtype=self.dtype
        )
        dense = sparse.to_dense()
        x = torch.randn(
            self.batch, self.in_features, device=device, dtype=self.dtype, requires_grad=self.train
        )
        grad = x.new_empty(self.batch, self.out_features).normal_()

        def step(layer: nn.Module) -> object:
            out = layer(x)
            return (out, *torch.autograd.grad(out, (x, *layer.parameters()), grad)) if self.train else out

        def check() -> None:
            want = step(dense)
            if isinstance(want, tuple):
                want = *want[:2], want[2][sparse.pattern.to_mask()], want[3]
            assert_matches(step(sparse), want)

        for layer in sparse, dense:
            layer.requires_grad_(self.train)
        step(sparse)  # builds the plans, which count as memory
        nbytes = {"ours": held_bytes(sparse), "dense": held_bytes(dense)}
        baselines = {"dense": partial(step, dense)}
        if PackedLinear.suits(x):
            baselines["oneDNN"] = partial(
                step, QuickLinear(dense) if self.train else PackedLinear(dense, len(x))
            )
        return Race(partial(step, sparse), baselines, check, nbytes)

    def at_every_batch(self) -> list["Workload"]:
        return [replace(self, batch=batch) for batch in BATCHES]

    def describe(self, *details: str) -> str:
        passes = "forward and backward" if self.train else "forward"
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join([f"{self.in_features}->{self.out_features}", *details, dtype, passes])

    def __str__(self) -> str:
        return self.describe(f"batch {self.batch}")


def speedups(results: dict[float, Result]) -> dict[float, float]:
    return {density: result.speedups[result.best].median for density, result in results.items()}


def savings(results: dict[float, Result]) -> dict[float, float]:
    """Dense bytes over ours."""
    return {density: result.nbytes["dense"] / result.nbytes["ours"] for density, result in results.items()}


def break_even(gains: dict[float, float]) -> float | None:
    """The density at which a gain over dense, by ascending density, first falls to 1 from above.

    It is interpolated on logarithmic axes; 1 if the gain never falls so far, and None if it is never above.
    """
    points = [(math.log(density), math.log(gain)) for density, gain in gains.items()]
    for (low, before), (high, after) in pairwise(points):
        if before > 0 >= after:
            return math.exp(low + (high - low) * before / (before - after))
    return 1.0 if points[-1][1] > 0 else None
