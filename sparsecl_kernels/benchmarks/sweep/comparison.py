"""Turns forward calls into a `Race`: with backward or compiled as drawn, and checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.onednn import on_onednn
from ...formats.bit_mask import BitMask
from ...formats.winners import Winners
from ...runtime.backend import use_backend
from ...runtime.timer import Contender
from ..case import Race, assert_matches


@dataclass(frozen=True)
class Call:
    """`forward(*inputs)`, and the tensors whose gradients a backward pass takes."""

    forward: Callable[..., Any]
    inputs: Sequence[Any]
    leaves: Sequence[Tensor] = ()

    @classmethod
    def of(cls, forward: Callable[..., Any], x: Any, layer: nn.Module | None = None) -> "Call":
        """For one input, with the gradients of it and of the layer that `forward` is or stands for."""
        layer = forward if isinstance(forward, nn.Module) else layer
        return cls(forward, [x], [*_floats(x), *(layer.parameters() if layer is not None else ())])


@dataclass(frozen=True)
class Comparison:
    """Our call and its baselines, the usual one first. Our answer must equal the reference back end's.

    Or it must equal `answer()`, which for `Winners` gives the rows that they are chosen from: rounding may
    decide a near tie either way. `references` are timed too, but are no plain PyTorch for this job. `reset`
    undoes what a call changes.
    """

    ours: Call
    baselines: Mapping[str, Call]
    references: Mapping[str, Call] = field(default_factory=dict)
    reset: Callable[[], object] | None = None
    answer: Callable[[], Tensor] | None = None

    def with_onednn(self) -> "Comparison":
        """For a usual baseline that makes a dense product: in float32 on a CPU, it races on oneDNN too."""
        name, usual = next(iter(self.baselines.items()))
        if not (usual.inputs[0].is_cpu and usual.inputs[0].dtype is torch.float32):
            return self
        quick = replace(usual, forward=on_onednn(usual.forward))
        return replace(self, baselines={**self.baselines, f"{name} on oneDNN": quick})

    def race(self, backward: bool, compiled: bool) -> Race:
        """Compiled, we meet only the usual baseline, compiled too."""
        ours, baselines = self.ours, {**self.baselines, **self.references}
        if compiled:
            torch.compiler.reset()
            name, usual = next(iter(baselines.items()))
            ours, baselines = _compiled(ours), {name: _compiled(usual)}
        steps = {name: _step(call, backward) for name, call in baselines.items()}
        return Race(_step(ours, backward), steps, partial(self._check, ours, backward))

    def _check(self, ours: Call, backward: bool) -> None:
        got = self._from_the_start(ours)
        with use_backend("reference"):
            want: Any = self._from_the_start(self.ours) if self.answer is None else self.answer()
        if isinstance(got, Winners) and isinstance(want, Tensor):
            want = _same_winners(got, want)
        if isinstance(got, BitMask):
            return assert_matches(got.words, want.words)
        if isinstance(got, Winners):
            assert_matches(got.indices, want.indices)
        got, want = _floats(got), _floats(want)
        assert_matches(got, want)
        if backward:
            grad = [torch.randn_like(each) for each in got]
            ours_back = torch.autograd.grad(got, ours.leaves, grad)
            with use_backend("reference"):
                theirs_back = torch.autograd.grad(want, ours.leaves, grad)
            assert_matches(*([each.to_dense() for each in grads] for grads in (ours_back, theirs_back)))

    def _from_the_start(self, call: Call) -> Any:
        if self.reset is not None:
            self.reset()
        torch.manual_seed(0)
        return call.forward(*call.inputs)


def _same_winners(winners: Winners, scores: Tensor) -> Winners:
    values = scores.gather(-1, winners.indices)
    assert_matches(values.sort(descending=True).values, scores.topk(values.shape[-1]).values)
    return Winners(values, winners.indices, winners.width)


def _floats(out: Any) -> tuple[Tensor, ...]:
    return (out.values,) if isinstance(out, Winners) else out if isinstance(out, tuple) else (out,)


def _compiled(call: Call) -> Call:
    return replace(call, forward=torch.compile(call.forward, dynamic=False))


def _step(call: Call, backward: bool) -> Contender:
    forward = partial(call.forward, *call.inputs)
    if not backward:
        return forward
    grad = [torch.empty_like(each).uniform_(-1, 1) for each in _floats(forward())]
    return lambda: torch.autograd.grad(_floats(forward()), call.leaves, grad)
