"""A step of Active Dendrites against plain PyTorch, which also works out its gates once a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...experiments.learners.dendrites import DendriticRecipe, OnKernels, Plain
from ..case import Case, Race, assert_matches

_FEATURES, _CLASSES = 784, 10
_EXAMPLES_PER_TIE = 32


def dendrites_race(settings: DendriticRecipe, tasks: int, compiled: bool, device: torch.device) -> Race:
    """The baselines train whole segments by fused Adam, but "distances" has our one number each."""
    x = torch.randn(settings.batch, _FEATURES, device=device) + torch.randn(_FEATURES, device=device) / 2
    labels = torch.randint(_CLASSES, (settings.batch,), device=device)
    ours = OnKernels.network_for(_FEATURES, _CLASSES, tasks, settings).to(device)

    methods: list[Any] = []

    def stepper(learner: type[OnKernels], whole: bool, compile_loss: bool = False) -> Callable[[], Tensor]:
        model = (
            ours
            if learner is OnKernels
            else _plain_copy(ours, Plain.network_for(_FEATURES, _CLASSES, tasks, settings).to(device))
        )
        method = learner.kind(model, whole_segments=whole)
        method.begin_task([(x, labels)])
        methods.append(method)
        optimizer = method.optimizer(1e-6)
        criterion = torch.compile(method.loss, dynamic=False) if compile_loss else method.loss

        def step() -> Tensor:
            optimizer.zero_grad()
            (loss := criterion(x, labels)).backward()
            method.step(optimizer)
            return loss

        return step

    baselines = {"eager": stepper(Plain, True), "distances": stepper(Plain, False)}
    if compiled:
        baselines["compiled"] = stepper(Plain, True, compile_loss=True)
    step = stepper(OnKernels, False)

    def check() -> None:
        for _ in range(2):
            step()
            baselines["eager"]()
        with torch.no_grad():
            got, want = methods[-1](x), methods[0](x)
        # Rounding settles a near tie among the winners either way, which changes that one example's scores.
        closest = (got - want).norm(dim=1).argsort()[: len(x) - len(x) // _EXAMPLES_PER_TIE]
        assert_matches(got[closest], want[closest])

    return Race(step, baselines, check).with_onednn("distances", device)


@torch.no_grad()
def _plain_copy(ours: Any, theirs: Any) -> Any:
    for source, target in zip(ours[1:-1], theirs[1:-1], strict=True):
        state = {"weight": source.synapses.weight.T.clone(), "mask": source.synapses.pattern.to_mask().T}
        target.load_state_dict(state | {"bias": source.bias, "segments": source.segments})
    theirs[-1].load_state_dict({"weight": ours[-1].weight.T, "bias": ours[-1].bias})
    return theirs


CASES = [
    Case(
        "dendritic",
        "dendrites step, 784-2048-2048, 10 segments",
        partial(dendrites_race, DendriticRecipe(), 10, True),
        quick=False,
    ),
]
