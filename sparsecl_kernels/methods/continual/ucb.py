"""Uncertainty-guided continual learning (Ebrahimi et al., 2020): a weight moves as far as it is unsure."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus
from torch.optim import Optimizer

from ...nn.bayesian import BayesianLayer, with_divergence
from ...runtime.checks import check_integer, checked_positive
from ..batches import Batches, Inputs
from ..interface import Criterion
from .base import Continual

DIVERGENCE_WEIGHT = 0.001


class BayesByBackprop(Continual):
    """Trains the Bayesian layers of `model` and `head`, with a rate for each weight if there is one.

    The loss is the criterion plus `divergence_weight` times the divergence for each training example, so
    `begin_task` needs the data, unless you give the number of `examples`. It is the mean of `samples` draws
    of the weights.
    """

    layer_kind: ClassVar[type[nn.Module]] = BayesianLayer

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        samples: int = 1,
        divergence_weight: float = DIVERGENCE_WEIGHT,
        examples: int | None = None,
        criterion: Criterion = cross_entropy,
    ) -> None:
        super().__init__(model, head, criterion=criterion)
        self.samples = check_integer("samples", samples, 1)
        self.examples = None if examples is None else check_integer("examples", examples, 1, 2**62)
        self.divergence_weight = checked_positive("divergence_weight", divergence_weight, or_zero=True)
        self.layers: dict[str, Any] = {
            name: each for name, each in model.named_modules() if isinstance(each, self.layer_kind)
        }
        if not self.layers:
            raise ValueError("model must have a BayesianLinear or BayesianConv2d layer; see bayesian_")

    def posteriors(self) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
        """`(mu, rho)` of all that the tasks share, by the name of `mu` in the model."""
        return {
            f"{name}.{part}_mu".lstrip("."): pair
            for name, layer in self.layers.items()
            for part, pair in zip(("weight", "bias"), layer.posteriors(), strict=False)
        }

    def rates(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Parameters, each with the share of the optimiser's step it takes in this task, in its shape."""
        return []

    def prepare(self, data: Batches | None) -> None:
        if data is None and self.examples is None:
            raise ValueError("data must be given to begin_task, since its examples share the divergence")
        count = self.examples or sum(len(y) for _, y in data or ())
        self.memory["examples"] = torch.tensor(count, device=self.device)

    def drawn(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The open task's outputs `(batch, ...)` under one draw of the weights, and its scalar divergence."""
        return with_divergence(self, x)

    def batch_loss(self, x: Inputs, y: Tensor) -> Tensor:
        if not self.task_is_open:
            raise ValueError("no task is open; call begin_task before loss")
        share = self.divergence_weight / self.memory["examples"]
        draws = [self.drawn(x) for _ in range(self.samples)]
        return torch.stack([self.criterion(out, y) + share * divergence for out, divergence in draws]).mean()

    @torch.no_grad()
    def update(self, optimizer: Optimizer) -> None:
        """Scales the step itself, since an optimiser such as Adam would undo a scaled gradient."""
        before = [(parameter, parameter.clone(), rate) for parameter, rate in self.rates()]
        optimizer.step()
        for parameter, start, rate in before:
            torch.lerp(start, parameter, rate, out=parameter)

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        self.memory.set_group("rates", {})


class UCB(BayesByBackprop):
    """After the first task, each mean's rate is multiplied by `gain` times its sigma as the task begins.

    Heads, and layers that are not Bayesian, keep the full rate. `constant_rate` is the control: every mean
    gets the average sigma, which shows what is owed to uncertainty and what to a smaller rate.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        gain: float = 10.0,
        constant_rate: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, head, **options)
        self.gain, self.constant_rate = checked_positive("gain", gain), constant_rate

    @torch.no_grad()
    def prepare(self, data: Batches | None) -> None:
        super().prepare(data)
        if self.num_tasks:
            rates = {name: self.gain * softplus(rho) for name, (_, rho) in self.posteriors().items()}
            if self.constant_rate:
                average = torch.cat([each.flatten() for each in rates.values()]).mean()
                rates = {name: average.to(rate.dtype, copy=True) for name, rate in rates.items()}
            self.memory.set_group("rates", rates)

    def rates(self) -> list[tuple[nn.Parameter, Tensor]]:
        posteriors = self.posteriors()
        return [(posteriors[name][0], rate) for name, rate in self.memory.group("rates").items()]
