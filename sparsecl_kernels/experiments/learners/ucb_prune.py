"""UCB-P on a Bayesian perceptron with a head and a mask a task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...methods.continual.ucb_prune import TOLERANCE, UCBPrune
from .ucb import BayesianLearner, BayesianRecipe, PlainSampling


class PlainUCBPrune(PlainSampling, UCBPrune):
    """With bool masks."""

    def largest(self, scores: Tensor, count: int) -> Tensor:
        indices = scores.flatten().topk(count, sorted=False).indices
        return (
            torch.zeros_like(scores, dtype=torch.bool).flatten().index_fill_(0, indices, True).view_as(scores)
        )

    def masked(self, mu: Tensor, mask: Tensor) -> Tensor:
        return mu * mask

    def unpacked(self, mask: Tensor, shape: torch.Size) -> Tensor:
        return mask


class OnKernels(BayesianLearner):
    @dataclass(frozen=True)
    class Settings(BayesianRecipe):
        tolerance: float = TOLERANCE

    method: UCBPrune
    kind: ClassVar[type[UCBPrune]] = UCBPrune
    arguments = ("tolerance",)
    held_out = 0.05

    def report(self) -> dict[str, Any]:
        return {"free_share": self.method.free_share()}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [f"{result['free_share']:.1%} of the shared weights are still free."]


class Plain(OnKernels):
    kind = PlainUCBPrune
    takes_model = False


ON_KERNELS, PLAIN = OnKernels, Plain
