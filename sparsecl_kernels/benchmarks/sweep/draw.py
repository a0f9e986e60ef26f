"""The random choices that make up a case."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...formats.winners import Winners
from ...runtime.extension import available_instruction_sets
from ..cases.wide import random_winners
from .comparison import Comparison

Choice = TypeVar("Choice")

# The most multiply-adds in a call, and elements in a tensor. A GPU gets the second pair.
_CPU_BOUNDS, _GPU_BOUNDS = (1e9, 6e6), (3e11, 1e8)
# torch emulates half-precision products on a CPU that has no instructions for them.
_EMULATED_COST = 16


@dataclass(frozen=True)
class Drawn:
    """What an op makes of a `Draw`."""

    sizes: str
    build: Callable[[], Comparison]


class Draw:
    """How a case is called, and a source of its sizes. An op may overrule the first."""

    def __init__(self, key: str, device: torch.device, scale: float) -> None:
        self.random = random.Random(key)
        self.device, self.scale = device, scale
        self.way = self.pick(["function", "layer", "compiled"], [47, 50, 3])
        self.backward = self.chance(0.4)
        self.dtype = self.pick([torch.float32, torch.bfloat16, torch.float16], [6, 3, 1])
        on_cpu = device.type == "cpu"
        self.one_thread = self.chance(0.3) and on_cpu
        self.avx2 = self.chance(0.25) and on_cpu and "avx512" in available_instruction_sets()

    def __str__(self) -> str:
        words = [self.way, "backward" if self.backward else "forward", str(self.dtype).removeprefix("torch.")]
        return ", ".join(words + ["one-thread"] * self.one_thread + ["avx2"] * self.avx2)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, choices: Sequence[Choice], weights: Sequence[float] | None = None) -> Choice:
        return self.random.choices(choices, weights)[0]

    def between(self, low: float, high: float) -> float:
        """Uniform in the logarithm."""
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def count(self, low: int, high: int) -> int:
        """Often a round number, as users choose, and otherwise any."""
        count = round(self.between(low, high))
        if self.chance(0.4):
            count &= -1 << max(count.bit_length() - 2, 0)
        return max(count, low)

    def width(self, low: int = 10) -> int:
        return self.count(low, 50_000)

    def batch(self) -> int:
        return 1 if self.chance(0.1) else self.count(1, 8192)

    def k(self, width: int) -> int:
        return self.count(1, width) if self.chance(0.6) else max(round(width * self.between(0.01, 0.6)), 1)

    def density(self) -> float:
        return float(f"{self.between(0.001, 1) if self.chance(0.6) else self.random.uniform(0.05, 1):.2g}")

    def fits(self, multiply_adds: float, *elements: float) -> bool:
        """Whether a forward call of that much work, on tensors of those sizes, is within the bounds."""
        on_cpu = self.device.type == "cpu"
        most_work, most_elements = _CPU_BOUNDS if on_cpu else _GPU_BOUNDS
        emulated = on_cpu and (self.dtype is torch.float16 or (self.avx2 and self.dtype is torch.bfloat16))
        work = multiply_adds * (2 if self.backward else 1) * (_EMULATED_COST if emulated else 1)
        return work <= most_work * self.scale and max(elements) <= most_elements * self.scale

    def product(self, passes: int = 1) -> tuple[int, int, int]:
        """The batch, inputs and outputs of a matrix product that fits, with some passes over its weight."""
        while True:
            batch, inputs, outputs = self.batch(), self.width(), self.width()
            if self.fits(batch * inputs * outputs, passes * inputs * outputs, batch * (inputs + outputs)):
                return batch, inputs, outputs

    @property
    def like(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}

    @property
    def noise_seed(self) -> int | None:
        """Left to itself, compiled code would draw another seed than the reference."""
        return 1 if self.way == "compiled" else None

    def normal(self, *shape: int) -> Tensor:
        """An input, which needs a gradient if the case has a backward pass."""
        return torch.randn(shape, **self.like, requires_grad=self.backward)

    def winners(self, batch: int, k: int, width: int) -> Winners:
        drawn = random_winners(batch, k, width, self.device)
        return Winners(drawn.values.to(self.dtype).requires_grad_(self.backward), drawn.indices, width)

    def mask(self, shape: Sequence[int], density: float, skewed: bool = False) -> Tensor:
        """Skewed rows have log-normal shares, so that a few hold most of the entries."""
        shares = torch.ones(shape[0], *[1] * (len(shape) - 1), device=self.device)
        if skewed:
            shares /= shares.log_normal_(0, 1.5).mean()
        return torch.rand(shape, device=self.device) < density * shares

    def call(self, layer: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.way == "function" else layer
