"""Dynamic sparse training against the same on masked dense weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ...baselines import regrowth as baseline
from ...baselines.onednn import linear_on_onednn
from ...experiments.learners.bases.learner import perceptron
from ...formats.pattern import Pattern
from ...formats.random_pattern import random_pattern
from ...methods import RigL, erk_densities
from ...nn.sparse import SparseLinear
from ...ops.regrowth import random_absent, topk_gradient
from ...profiling.profile import held_bytes
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches
from ..peaks import measure_peak

_SHARE, _FOR_EVER = 0.3, 10**9


def check_growth(pattern: Pattern, grown: Tensor, k: int) -> None:
    positions = grown[0] * pattern.shape[1] + grown[1]
    if len(positions.unique()) != k or torch.isin(positions, pattern.positions()).any():
        raise AssertionError(f"these are not {k} distinct absent entries")


def dense_topk_gradient(x: Tensor, grad: Tensor, present: Tensor, k: int) -> Tensor:
    return baseline.largest_absent(linear_on_onednn(grad.T, x.T, None).float(), present, k)


def _largest(inputs: int, outputs: int, density: float, batch: int, device: torch.device) -> Race:
    pattern = random_pattern((outputs, inputs), density, None, device)
    x, grad = torch.randn(batch, inputs, device=device), torch.randn(batch, outputs, device=device)
    k = round(_SHARE * pattern.nnz)
    ours = partial(topk_gradient, x, grad, pattern, k)
    theirs = partial(dense_topk_gradient, x, grad, pattern.positions(), k)

    def check() -> None:
        """By value, since rounding may decide a near tie either way."""
        magnitudes = (grad.T @ x).abs()
        check_growth(pattern, grown := ours(), k)
        assert_matches(magnitudes[tuple(grown)].sort().values, magnitudes.flatten()[theirs()].sort().values)

    return Race(ours, {"dense": theirs}, check)


def _draw(side: int, density: float, device: torch.device) -> Race:
    pattern = random_pattern((side, side), density, None, device)
    k, present = round(_SHARE * pattern.nnz), pattern.positions()

    def by_rejection() -> Tensor:
        drawn = torch.randint(side * side, (k + k // 4,), device=device).unique()
        drawn = drawn[present[torch.searchsorted(present, drawn).clamp_max(len(present) - 1)] != drawn]
        return drawn[torch.randperm(len(drawn), device=device)[:k]]

    ours = partial(random_absent, pattern, k)
    baselines: dict[str, Contender] = {
        "mask": partial(baseline.random_absent, side * side, present, k),
        "rejection": by_rejection,
    }
    return Race(ours, baselines, lambda: check_growth(pattern, ours(), k))


def _training_bytes(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Weights, gradients and momentum. Our indices and plans count, and the baseline's masks do not."""
    states = [each for state in optimizer.state.values() for each in state.values()]
    return held_bytes(model) + sum(each.nbytes for each in (*model.parameters(), *states))


def _period(widths: tuple[int, ...], density: float, batch: int, every: int, device: torch.device) -> Race:
    """From one rewiring to the next."""
    x, labels = (
        torch.randn(batch, widths[0], device=device),
        torch.randint(widths[-1], (batch,), device=device),
    )
    dense = perceptron(widths).to(device)
    layers: list[Any] = list(dense)[1::2]
    densities = erk_densities([layer.weight.shape for layer in layers], density)
    masked = baseline.MaskedRewiring(layers, densities, _FOR_EVER, every, _SHARE, True)
    sparse, dense = deepcopy(dense), baseline.on_onednn(dense)
    for place, layer in zip(range(1, len(dense), 2), layers, strict=True):
        if layer.weight in masked.masks:
            sparse[place] = SparseLinear.from_dense(layer, masked.masks[layer.weight].bool())
    rigl = RigL(sparse, _FOR_EVER, every=every, fraction=_SHARE)
    optimizers = {each: torch.optim.SGD(each.parameters(), 1e-3, 0.9, fused=True) for each in (sparse, dense)}

    def train(model: nn.Sequential, rewire: Callable[[], object]) -> Tensor:
        for _ in range(every):
            optimizers[model].zero_grad()
            cross_entropy(model(x), labels).backward()
            optimizers[model].step()
            rewire()
        cross_entropy(out := model(x), labels).backward()
        return out

    ours, theirs = (
        partial(train, sparse, rigl.step),
        partial(train, dense, partial(masked.step, optimizers[dense])),
    )
    nbytes: dict[str, int] = {}

    def check() -> None:
        assert_matches(ours(), theirs())
        nbytes.update(
            {
                name: _training_bytes(*each)
                for name, each in zip(("ours", "masked dense"), optimizers.items(), strict=True)
            }
        )

    return Race(ours, {"masked dense": theirs}, check, nbytes)


class _HugeLayer:
    """The dense gradient alone would take 40 GB."""

    def __init__(self, device: torch.device) -> None:
        self.layer = SparseLinear(100_000, 100_000, density=0.001, device=device)
        self.optimizer = torch.optim.Adam(self.layer.parameters(), fused=True)
        self.x, self.target = torch.randn(2, 32, 100_000, device=device)

    def step(self) -> None:
        self.optimizer.zero_grad()
        mse_loss(self.layer(self.x.detach().requires_grad_()), self.target).backward()
        self.optimizer.step()

    def rewire(self, times: int) -> None:
        rigl = RigL(self.layer, _FOR_EVER, every=2, fraction=_SHARE)
        for _ in range(2 * times):
            self.step()
            rigl.step()


def _rewiring_twice() -> Contender:
    return partial(_HugeLayer(torch.device("cpu")).rewire, 2)


def _huge(device: torch.device) -> Race:
    """The time is a step's, and the bytes are the peak of a whole process that also rewires."""
    nbytes, huge = {"ours": measure_peak(_rewiring_twice).run}, _HugeLayer(device)

    def check() -> None:
        before = huge.layer.pattern
        huge.rewire(1)
        moved = int((huge.layer.values == 0).sum())
        if huge.layer.pattern.nnz != before.nnz or not 0.99 < moved / (_SHARE * before.nnz) < 1.01:
            raise AssertionError(f"{moved} of {huge.layer.pattern.nnz} weights are new")

    return Race(huge.step, {}, check, nbytes)


_case = partial(Case, "regrowth")
CASES = [
    _case("topk_gradient 4096->4096, density 0.05, batch 128", partial(_largest, 4096, 4096, 0.05, 128)),
    _case("topk_gradient 784->300, density 0.1, batch 128", partial(_largest, 784, 300, 0.1, 128)),
    _case(
        "topk_gradient 768->3072, density 0.1, batch 4096",
        partial(_largest, 768, 3072, 0.1, 4096),
        quick=False,
    ),
    _case("random_absent 4096->4096, density 0.05", partial(_draw, 4096, 0.05), quick=False),
    _case(
        "10 RigL steps and a rewiring, 784-4096-4096-10, density 0.05, batch 128",
        partial(_period, (784, 4096, 4096, 10), 0.05, 128, 10),
        quick=False,
    ),
    _case("RigL with Adam, 100000->100000, 10M weights, batch 32", _huge, quick=False),
]
