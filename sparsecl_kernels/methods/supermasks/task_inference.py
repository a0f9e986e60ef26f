"""Finding which of a model's tasks some input belongs to."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.supermask import masked_sums
from ...runtime.checks import check_choice, check_real
from ...runtime.precision import working_dtype
from ..samples import Samples, logits_of
from .task_bank import TaskBank, Tensors
from .task_model import TaskModel

MODES = ("auto", "exact", "one-shot", "binary", "gamma")
OBJECTIVES = ("G", "H")

# A wrong mask is often sure of one sample, which fools the entropy. But some masks hold their superfluous
# outputs lower than others on any input, which fools G where tasks are alike, however many the samples.
_ENOUGH_FOR_ENTROPY = 8
_PASSES_A_HEAT, _CUT = 4096, 8  # one task in so many goes on from a heat
_PASSES_AT_ONCE = 8192  # of a sample through a mask; bounds the activations that are held


def check_search(mode: str, objective: str | None, gamma: float) -> None:
    check_choice("mode", mode, MODES)
    if objective is not None:
        check_choice("objective", objective, OBJECTIVES)
    if not 0 < check_real("gamma", gamma) < 1:
        raise ValueError(f"gamma must be strictly between 0 and 1; got {gamma}")


@dataclass(frozen=True)
class Search:
    """The ways to search a bank. Run it while `evaluating`."""

    network: TaskModel
    num_classes: int
    objective: str | None

    def best(self, bank: TaskBank, x: Samples, mode: str, gamma: float) -> int:
        if len(bank) == 1:
            return 0
        if self.objective is None and mode in ("auto", "exact") and len(x) >= _ENOUGH_FOR_ENTROPY:
            return replace(self, objective="H").best(bank, x, mode, gamma)
        if mode == "exact":
            return _lowest(self.doubts(bank, x).sum(0), 1)[0]
        if mode == "auto":
            return self._by_heats(bank, x)
        share = {"one-shot": 0, "binary": 0.5, "gamma": gamma}[mode]
        numbers = _lowest(self.slopes(bank, x), min(max(math.ceil(share * len(bank)), 1), len(bank) - 1))
        return numbers[self.best(bank.subset(numbers), x, mode, gamma)] if len(numbers) > 1 else numbers[0]

    def _by_heats(self, bank: TaskBank, x: Samples, earlier: Tensor | float = 0.0) -> int:
        """All tasks run on the first samples, and the best few go on to the next."""
        count = max(_PASSES_A_HEAT // len(bank), 2) if len(bank) > _CUT else len(x)
        totals = earlier + self.doubts(bank, x[:count]).sum(0)
        if count >= len(x):
            return _lowest(totals, 1)[0]
        numbers = _lowest(totals, max(len(bank) // _CUT, _CUT))
        return numbers[self._by_heats(bank.subset(numbers), x[count:], totals[numbers])]

    def best_for_each(self, bank: TaskBank, x: Samples, mode: str, gamma: float) -> Tensor:
        if len(x) and mode in ("auto", "exact"):
            return _checked(self.doubts(bank, x)).argmin(1)
        found = [self.best(bank, x[sample : sample + 1], mode, gamma) for sample in range(len(x))]
        return torch.tensor(found, dtype=torch.int64, device=x.device)

    @torch.no_grad()
    def doubts(self, bank: TaskBank, x: Samples) -> Tensor:
        """`(samples, tasks)`: the objective under each task's own mask."""
        if len(x) <= len(bank) and self.network.is_linear:
            # vmap refuses some models, such as those that branch on values. Real faults recur in the loop.
            with suppress(RuntimeError):
                return self._doubts_at_once(bank, x)
        outputs = (self._logits(bank.task(number), x) for number in range(len(bank)))
        return torch.stack([self._doubt(out[..., None])[:, 0] for out in outputs], dim=1)

    def _doubts_at_once(self, bank: TaskBank, x: Samples) -> Tensor:
        run, step = torch.vmap(self._logits, (0, None), -1), max(_PASSES_AT_ONCE // len(bank), 1)
        parts = (x[first : first + step] for first in range(0, len(x), step))
        return torch.cat([self._doubt(run(bank.stacked(), part)) for part in parts])

    def _logits(self, task: Tensors, x: Samples) -> Tensor:
        return logits_of(self.network.call(task, *x.arguments()))

    def _doubt(self, outputs: Tensor) -> Tensor:
        """From `(samples, ..., outputs, tasks)` to `(samples, tasks)`. G here is the superfluous log-odds."""
        outputs = outputs.to(working_dtype(outputs))
        if self._uses_superfluous(outputs.shape[-2]):
            real, superfluous = outputs.tensor_split([self.num_classes], dim=-2)
            doubt = superfluous.logsumexp(-2) - real.logsumexp(-2)
        else:
            doubt = _entropy(outputs, -2)
        return doubt.reshape(len(doubt), -1, doubt.shape[-1]).sum(1)

    def slopes(self, bank: TaskBank, x: Samples) -> Tensor:
        """`(tasks,)`: the objective's gradient for each task's share of their even superposition."""
        with torch.inference_mode(False), torch.enable_grad():
            stacked = bank.stacked()
            mixture = {name: _mean(stacked[name]) for name in bank.names}
            trained = [name for name, _ in self.network.model.named_parameters() if name in bank]
            leaves = [mixture[name].requires_grad_() for name in trained]
            for name, layer in self.network.layers.items():
                leaves.append(
                    (layer.weight_orig * bank.mean_mask(name)).to(layer.weight_orig.dtype).requires_grad_()
                )
                mixture[name.removesuffix("mask_words") + "weight_orig"] = leaves[-1]
                mixture[name] = torch.full_like(stacked[name][0], -1)
            outputs = self._logits(mixture, x.cloned())
            grads = torch.autograd.grad(self._objective(outputs), leaves, materialize_grads=True)
        pairs = zip(self.network.layers.items(), grads[len(trained) :], strict=True)
        terms = [masked_sums(layer.weight_orig, grad, bank.masks[name]) for (name, layer), grad in pairs]
        for name, grad in zip(trained, grads, strict=False):
            terms.append((stacked[name] * grad).reshape(len(bank), -1).sum(1))
        return sum(terms[1:], terms[0])

    def _objective(self, outputs: Tensor) -> Tensor:
        outputs = outputs.to(working_dtype(outputs))
        if not self._uses_superfluous(outputs.shape[-1]):
            return _entropy(outputs, -1).mean()
        real, superfluous = outputs.tensor_split([self.num_classes], dim=-1)
        return torch.cat([real.detach(), superfluous], -1).logsumexp(-1).mean()

    def _uses_superfluous(self, outputs: int) -> bool:
        if outputs < self.num_classes + (self.objective == "G"):
            need = "more outputs than" if self.objective == "G" else "at least as many outputs as"
            raise ValueError(f"the model needs {need} its {self.num_classes} classes; it has {outputs}")
        return self.objective != "H" and outputs > self.num_classes


def _entropy(outputs: Tensor, dim: int) -> Tensor:
    logarithms = outputs.log_softmax(dim)
    return -(logarithms.exp() * logarithms).sum(dim)


def _mean(stacked: Tensor) -> Tensor:
    return stacked.mean(0) if stacked.is_floating_point() else stacked[-1].clone()


def _checked(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise ValueError("the task cannot be inferred: the model's outputs for x are not finite")
    return values


def _lowest(values: Tensor, count: int) -> list[int]:
    """Positions, ascending. Among equal values the earlier task wins."""
    if count == 1:
        return [int(_checked(values).argmin())]
    return sorted(_checked(values).argsort(stable=True)[:count].tolist())
