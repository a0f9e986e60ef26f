"""Wide layers against stored indices with `scatter_add_`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.winners import stored_wide, stored_wide_in_chunks
from ...formats.winners import Winners
from ...nn.wide import WideLinear
from ...ops.wide.wiring import synapses
from ...profiling.profile import held_bytes
from ...runtime.backend import use_backend
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches
from ..peaks import measure_peak

MILLION = 1 << 20


def random_winners(batch: int, k: int, width: int, device: torch.device) -> Winners:
    """One from each of k equal runs of units, so that no dense row is ever made."""
    indices = torch.arange(k, device=device) * width // k + torch.randint(
        width // k, (batch, k), device=device
    )
    return Winners(torch.rand(batch, k, device=device), indices, width)


def stored_synapses(layer: WideLinear) -> tuple[Tensor, Tensor]:
    """The int32 targets and the weights of a layer that has not been trained or masked."""
    targets = layer.seed.new_empty(layer.mask.shape, dtype=torch.int32)
    weights = torch.full_like(targets, layer.wiring.scale, dtype=torch.float32)
    for units in torch.arange(layer.in_features, device=targets.device).split(256):
        rows = slice(int(units[0]), int(units[-1]) + 1)
        targets[rows], negative = synapses(units, layer.seed, layer.wiring)
        weights[rows] *= 1 - 2 * negative.char()
    return targets, weights


def _frozen(width: int, fan_out: int, active: int, batch: int, device: torch.device) -> Race:
    layer, winners = (
        WideLinear(width, width, fan_out=fan_out, device=device),
        random_winners(batch, active, width, device),
    )
    stored = stored_synapses(layer)
    ways = {"stored": stored_wide} | (
        {"stored, in chunks": stored_wide_in_chunks} if device.type == "cpu" else {}
    )
    baselines = {
        name: partial(way, winners.values, winners.indices, *stored, width) for name, way in ways.items()
    }
    nbytes = {"ours": held_bytes(layer), "stored": sum(each.nbytes for each in stored)}
    return Race(partial(layer, winners), baselines, nbytes=nbytes)


def _trainable(width: int, fan_out: int, k: int, batch: int, device: torch.device) -> Race:
    layer = WideLinear(width, width, fan_out=fan_out, trainable=True, sparse_grad=True, device=device)
    winners, grad = random_winners(batch, k, width, device), torch.randn(batch, width, device=device)
    targets, weights = stored_synapses(layer)
    values, indices = winners.values.requires_grad_(), winners.indices

    def ours() -> Any:
        return torch.autograd.grad(layer(winners), [values, *layer.parameters()], grad)

    def theirs() -> Any:
        return torch.autograd.grad(
            stored_wide(values, indices, targets, weights.requires_grad_(), width), [values, weights], grad
        )

    def check() -> None:
        assert_matches(*([each.to_dense() for each in step()] for step in (ours, theirs)))

    return Race(ours, {"stored": theirs}, check)


def _stack(width: int, depth: int, batch: int, device: torch.device) -> tuple[nn.Sequential, Winners]:
    layers = (WideLinear(width, width, fan_out=1024, k=4096, device=device) for _ in range(depth))
    return nn.Sequential(*layers), random_winners(batch, 4096, width, device)


def _check_stack(model: nn.Sequential, winners: Winners) -> None:
    """Each layer's last sample against the reference. Near ties may fall either way, so without places."""
    for layer in model:
        last, winners = Winners(winners.values[-1], winners.indices[-1], winners.width), layer(winners)
        with use_backend("reference"):
            assert_matches(winners.values[-1].sort().values, layer(last).values.sort().values)


def _lone_stack(width: int, depth: int, batch: int) -> Contender:
    model, winners = _stack(width, depth, batch, torch.device("cpu"))
    return partial(model, winners)


def _three_layers(device: torch.device) -> Race:
    """Nothing else fits: stored indices would take 26 GB. The bytes are the whole process's peak."""
    nbytes = {"ours": measure_peak(partial(_lone_stack, MILLION, 3, 64)).run}
    model, winners = _stack(MILLION, 3, 64, device)
    return Race(partial(model, winners), {}, partial(_check_stack, model, winners), nbytes)


def _ten_times_wider(device: torch.device) -> Race:
    (wide, winners), (narrow, fewer) = _stack(1_000_000, 1, 8, device), _stack(100_000, 1, 8, device)
    nbytes = {"ours": held_bytes(wide), "a tenth as wide": held_bytes(narrow)}
    baselines = {"a tenth as wide": partial(narrow, fewer)}
    return Race(partial(wide, winners), baselines, partial(_check_stack, wide, winners), nbytes)


CASES = [
    Case(
        "wide",
        "frozen 262144 wide, fan-out 1024, 2048 active, batch 8",
        partial(_frozen, 262144, 1024, 2048, 8),
        quick=False,
    ),
    Case(
        "wide",
        "frozen 50000 wide, fan-out 300, 1000 active, batch 16",
        partial(_frozen, 50000, 300, 1000, 16),
    ),
    Case(
        "wide",
        "trainable 50000 wide, fan-out 300, 500 active, batch 16, with backward",
        partial(_trainable, 50000, 300, 500, 16),
    ),
    Case(
        "wide",
        "frozen 1000000 wide, fan-out 1024, k=4096, batch 8",
        _ten_times_wider,
    ),
    Case(
        "wide", "three frozen layers 1048576 wide, fan-out 1024, k=4096, batch 64", _three_layers, quick=False
    ),
    Case(
        "wide",
        "frozen 1048576 wide, fan-out 1024, 4096 active, batch 64",
        partial(_frozen, MILLION, 1024, 4096, 64),
        device_type="cuda",
    ),
]
