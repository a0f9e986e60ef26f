"""Which GPUs the kernels serve, and how fast each is, for choosing among a product's routes."""

from dataclasses import dataclass, replace
from functools import cache

import torch

# A multiprocessor's multiply-adds a cycle, on tensor cores in half precision and without them in float32.
_WIDTHS = {(8, 0): (1024, 64), (9, 0): (2048, 128), (10, 0): (4096, 128), (10, 3): (4096, 128)}
_OTHER_WIDTHS = 512, 128


@dataclass(frozen=True, eq=False)
class Card:
    """Rates are for a microsecond. `pace` is the cycles of all multiprocessors, over an H100's."""

    capability: tuple[int, int]
    multiprocessors: int
    pace: float
    memory_bytes: float
    cache_bytes: float
    multiply_adds: dict[str, float]


def card_from(
    capability: tuple[int, int], multiprocessors: int, kilohertz: int, memory_kilohertz: int, bus_bits: int
) -> Card:
    """Scales the rates that were measured on an H100 by how a card's clocks and widths compare with its."""
    pace = multiprocessors * kilohertz / (132 * 1_980_000)
    half, single = _WIDTHS.get(capability, _OTHER_WIDTHS)
    on_tensor_cores = pace * half / 2048
    return Card(
        capability,
        multiprocessors,
        pace,
        memory_bytes=2.8e6 * memory_kilohertz * bus_bits / (2_619_000 * 5120),
        cache_bytes=6e6 * pace,
        multiply_adds={
            "half": 3.8e8 * on_tensor_cores,
            "tf32": 1.8e8 * on_tensor_cores,
            "ieee": 2.5e7 * pace * single / 128,
        },
    )


H100 = card_from((9, 0), 132, 1_980_000, 2_619_000, 5120)


@cache
def has_kernels(device: int) -> bool:
    """They need NVIDIA's warps of 32 threads, and the tensor cores of Ampere or later."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def card_of(device: int) -> Card:
    """For `Tensor.get_device()`. Triton's interpreter gets an H100's rates, but no Hopper kernel."""
    if device < 0:
        return replace(H100, capability=(8, 0))
    card = torch.cuda.get_device_properties(device)
    # A card that shares the host's memory may report none of its own.
    memory = card.memory_clock_rate or 2_619_000, card.memory_bus_width or 5120
    return card_from((card.major, card.minor), card.multi_processor_count, card.clock_rate, *memory)
