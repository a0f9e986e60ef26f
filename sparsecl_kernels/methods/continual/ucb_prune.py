"""UCB-P (Ebrahimi et al., 2020): a task keeps the weights of highest signal to noise, and frees the rest."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...formats.bit_mask import BitMask
from ...ops.masked import apply_mask
from ...ops.selection import topk_mask
from ...runtime.checks import check_fraction, check_real
from ...surgery.calling import evaluating
from ..batches import Batches, Inputs, accuracy
from ..outputs import through
from .ucb import BayesByBackprop

TOLERANCE = 0.005
_KEPT_SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class UCBPrune(BayesByBackprop):
    """After a task, freezes the free weights of largest `|mu| / sigma` and zeroes the others.

    It keeps the least share, the same in each layer, that costs at most `tolerance` of the accuracy on the
    validation data. A task's mask holds all that is frozen by its end, so its outputs never change. For that,
    the model's other parameters and statistics are frozen after the first task.
    """

    statistics_by_task = False

    def __init__(
        self, model: nn.Module, head: nn.Module | None = None, *, tolerance: float = TOLERANCE, **options: Any
    ) -> None:
        super().__init__(model, head, **options)
        check_fraction("tolerance", tolerance := check_real("tolerance", tolerance))
        self.tolerance = tolerance

    @property
    def needs_task(self) -> bool:
        return True

    def free_share(self) -> float:
        """Of the Bayesian weights and biases, those that no task has frozen."""
        free = [self._free(name, mu) for name, (mu, _) in self.posteriors().items()]
        return sum(int(each.sum()) for each in free) / sum(each.numel() for each in free)

    def learn(self, data: Any, validation: Any = None, **options: Any) -> int:
        _check_validation(validation)  # before the training, not after it
        return super().learn(data, validation, **options)

    def task_parameters(self) -> list[nn.Parameter]:
        bayesian = {each for pair in self.posteriors().values() for each in pair}
        frozen = set(self.model.parameters()) - bayesian if self.num_tasks else set()
        return [each for each in super().task_parameters() if each not in frozen]

    def prepare(self, data: Batches | None) -> None:
        super().prepare(data)
        for name, (mu, _) in self.posteriors().items() if self.num_tasks else ():
            self.memory[f"rates.{name}"] = self._free(name, mu).to(mu.dtype)
        self.train(self.training)

    def train(self, mode: bool = True) -> "UCBPrune":
        super().train(mode)
        for module in self.model.modules() if self.num_tasks else ():
            if getattr(module, "track_running_stats", False) or hasattr(module, "duty_cycle"):
                module.eval()
        return self

    def rates(self) -> list[tuple[nn.Parameter, Tensor]]:
        posteriors, rates = self.posteriors(), self.memory.group("rates")
        return [(each, rate) for name, rate in rates.items() for each in posteriors[name]]

    def outputs(self, x: Inputs, task: int | None) -> Tensor:
        if task is None or task == self.num_tasks:
            return super().outputs(x, task)
        masks = {name: each[task] for name, each in self.memory.group("masks").items()}
        return self._under(self._means(masks), task, x)

    @torch.no_grad()
    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        batches = self.batches(list(_check_validation(validation)))  # the same examples each time
        least = accuracy(self, batches) - self.tolerance
        for share in _KEPT_SHARES:
            masks = {name: self._strongest(name, *pair, share) for name, pair in self.posteriors().items()}
            if accuracy(partial(self._under, self._means(masks), self.num_tasks), batches) >= least:
                break
        for name, (mu, _) in self.posteriors().items():
            self.memory.append(f"masks.{name}", masks[name])
            mu.copy_(self.masked(mu, masks[name]))
        super().consolidate(data, validation)

    def _free(self, name: str, mu: Tensor) -> Tensor:
        if not self.num_tasks:
            return torch.ones_like(mu, dtype=torch.bool)
        return ~self.unpacked(self.memory[f"masks.{name}"][-1], mu.shape)

    def _strongest(self, name: str, mu: Tensor, rho: Tensor, share: float) -> Tensor:
        """The mask of the frozen weights, and of `share` of the free ones."""
        free = self._free(name, mu)
        ratios = (mu.float().abs() / softplus(rho.float())).nan_to_num_().masked_fill_(~free, torch.inf)
        return self.largest(ratios, mu.numel() - int((1 - share) * int(free.sum())))

    def _means(self, masks: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.masked(mu, masks[name]) for name, (mu, _) in self.posteriors().items()}

    def _under(self, means: dict[str, Tensor], task: int, x: Inputs) -> Tensor:
        with evaluating(self):
            features = through(self.model, x, means)
            return self.heads[task](features) if self.heads else features

    # How a mask is held: as the words of a `BitMask`.

    def largest(self, scores: Tensor, count: int) -> Tensor:
        """The words of a `BitMask` of the `count` largest `scores`, in their shape."""
        return topk_mask(scores, count).words

    def masked(self, mu: Tensor, mask: Tensor) -> Tensor:
        """`mu`, zeroed outside the words `mask` of a `BitMask` of its shape."""
        return apply_mask(mu, mask, False)

    def unpacked(self, mask: Tensor, shape: torch.Size) -> Tensor:
        """The words `mask` of a `BitMask`, as a bool tensor of `shape`."""
        return BitMask(mask, shape).to_bool()


def _check_validation(validation: Any) -> Any:
    if validation is None:
        raise ValueError("validation must be given, since its accuracy decides how much is pruned; got None")
    return validation
