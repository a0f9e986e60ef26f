"""EWC (Kirkpatrick et al., 2017), SI (Zenke et al., 2017) and MAS (Aljundi et al., 2018)."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...interop.parameters import Move, followers
from ...runtime.checks import check_choice, check_fraction, check_integer, checked_positive
from ...runtime.precision import widened
from ..batches import Batches
from ..outputs import with_length
from ..per_example.gradients import example_losses, mean_sizes
from .base import Continual, Criterion
from .penalties import Penalty, penalised_step

STRENGTHS = {"mas": 0.03, "ewc": 3000.0, "si": 100.0}
ANCHORS = "latest", "each"
_GROUPS = "importance", "anchor", "start", "path"  # of the memory, which hold a number for each weight
_WEIGHT_NAMES = "weight", "weight_orig", "values"  # of a dense, a masked and a sparse layer


class Anchored(Continual):
    """Holds the model's weights to where earlier tasks left them: `strength * sum(importance * distance^2)`.

    `step` adds that penalty's gradient, so `loss` leaves it out. `measure` is "mas", "ewc" or "si". Earlier
    importances are multiplied by `decay` as each task ends. With `anchors="each"`, every task pulls towards
    its own weights, which takes no more memory: a sum of such penalties is one about their weighted mean.
    `measured_batches` limits how many of a task's batches "mas" and "ewc" measure importance on.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        measure: str,
        strength: float | None = None,
        decay: float = 1.0,
        anchors: str = "latest",
        damping: float = 0.1,
        measured_batches: int | None = None,
        criterion: Criterion = cross_entropy,
    ) -> None:
        super().__init__(model, head, criterion=criterion)
        check_choice("measure", measure, STRENGTHS)
        check_choice("anchors", anchors, ANCHORS)
        check_fraction("decay", decay)
        damping = checked_positive("damping", damping)
        self.measure, self.decay, self.anchors, self.damping = measure, decay, anchors, damping
        self.strength = checked_positive(
            "strength", STRENGTHS[measure] if strength is None else strength, or_zero=True
        )
        most = measured_batches
        self.measured_batches = None if most is None else check_integer("measured_batches", most, 1, 2**62)
        self._l1 = 0.0
        self._unguarded: dict[str, Tensor] = {}  # the weights as the task began, until the penalty is used
        followers.add(self)
        self.register_load_state_dict_post_hook(_after_loading)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        followers.add(self)

    def entries_moved(self, moves: Mapping[Tensor, Move]) -> None:
        """Importances and anchors follow their weights through a swap or a rewiring."""
        self._follow_names()
        for name, parameter in self.model.named_parameters():
            if (move := moves.get(parameter)) is not None:
                places = [(self.memory.tensors, f"{group}.{name}") for group in _GROUPS]
                for table, key in *places, (self._unguarded, name):
                    if key in table and table[key].shape == move.old.shape:
                        table[key] = move.carry(table[key])

    def _follow_names(self) -> None:
        """A layer's weight has another name in each form."""
        present = dict(self.model.named_parameters())
        for table, prefix in (
            *((self.memory.tensors, f"{group}.") for group in _GROUPS),
            (self._unguarded, ""),
        ):
            for key in [key for key in table if key.startswith(prefix) and key[len(prefix) :] not in present]:
                layer, dot, name = key[len(prefix) :].rpartition(".")
                for heir in (layer + dot + each for each in _WEIGHT_NAMES if name in _WEIGHT_NAMES):
                    if heir in present:
                        table[prefix + heir] = table.pop(key)
                        break

    @property
    def importance(self) -> dict[str, Tensor]:
        """By the names of the model's parameters."""
        return self.memory.group("importance")

    def penalty(self) -> Tensor:
        """A scalar. EWC and MAS can train on `loss + penalty()` and a plain `optimizer.step()` instead."""
        if torch.is_grad_enabled() and self.measure != "si":
            self._unguarded = {}
        weights, anchors = dict(self.model.named_parameters()), self.memory.group("anchor")
        terms = (
            (each * (weights[name] - anchors[name]).square()).sum() for name, each in self.importance.items()
        )
        return self.strength * sum(terms, torch.zeros((), device=self.device))

    def prepare(self, data: Batches | None) -> None:
        self._follow_new_classes()
        self._check_still_held()
        start = {name: widened(each.detach()).clone() for name, each in self._trained().items()}
        if self.measure == "si":
            self.memory.set_group("start", start)
            self.memory.set_group("path", {name: torch.zeros_like(each) for name, each in start.items()})
        self._unguarded = start if self.num_tasks or self.measure == "si" else {}

    def update(self, optimizer: Optimizer) -> None:
        self._unguarded, kept = {}, self.memory.tensors.get
        penalties = {
            weight: Penalty(
                kept("importance." + name),
                kept("anchor." + name),
                self.strength,
                self._l1,
                kept("path." + name),
            )
            for name, weight in self.model.named_parameters()
        }
        penalised_step(optimizer, penalties)

    def scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        """`(batch,)`: for each example, the number whose gradient is measured."""
        if self.measure == "mas":
            return widened(outputs).square().reshape(len(outputs), -1).sum(1)
        return example_losses(self.criterion, outputs, y)

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        self._check_still_held()
        weights = self._trained()
        if any(not each.equal(widened(weights.get(name, each))) for name, each in self._unguarded.items()):
            raise ValueError(
                "the weights were trained without the method; call its step(optimizer), not optimizer.step()"
            )
        measured = self._measured(weights, data)
        if diverged := [name for name, each in measured.items() if not each.isfinite().all()]:
            raise ValueError(f"the importance of {diverged[0]} is not finite; lower the rate or the strength")
        for name, new in measured.items():
            anchor = widened(weights[name].detach()).clone()
            if f"importance.{name}" in self.memory:
                old = self.decay * self.memory[f"importance.{name}"]
                if self.anchors == "each":
                    share = torch.where(old > 0, old / (old + new), 0)
                    anchor.lerp_(self.memory[f"anchor.{name}"].to(anchor.dtype), share.to(anchor.dtype))
                new = new + old
            self.memory[f"importance.{name}"], self.memory[f"anchor.{name}"] = new, anchor
        for group in "start", "path":
            self.memory.set_group(group, {})
        self._unguarded = {}

    def _follow_new_classes(self) -> None:
        """The user may have put a larger last layer in place of the old one, with the new rows last."""
        last = {each for layer in self._output_layers() for each in layer.parameters()}
        for name, weight in self.model.named_parameters():
            for key in (f"importance.{name}", f"anchor.{name}") if weight in last else ():
                kept = self.memory.tensors.get(key, weight)
                if kept.shape[1:] == weight.shape[1:] and kept.numel() < weight.numel():
                    self.memory[key] = with_length(kept, len(weight))

    def _check_still_held(self) -> None:
        """Importances go by name, so a layer that was replaced by hand would have none, and be forgotten."""
        shapes = {name: each.shape for name, each in self.model.named_parameters()}
        if lost := [name for name, each in self.importance.items() if shapes.get(name) != each.shape]:
            raise ValueError(
                f"earlier tasks rely on {lost[0]}, which the model no longer has in that shape; "
                "swap layers with sparsify_ or densify_, and grow a classifier with num_classes, which the "
                "importances follow"
            )

    def _measured(self, weights: dict[str, nn.Parameter], data: Batches | None) -> dict[str, Tensor]:
        if self.measure == "si":
            start = self.memory.group("start")
            # A negative importance would push its weight away without bound.
            return {
                name: (path / ((weights[name].detach() - start[name]).square() + self.damping)).clamp_min(0)
                for name, path in self.memory.group("path").items()
                if name in weights
            }
        if data is None:
            raise ValueError(f"{self.measure} measures importance on data; pass the task's to end_task")
        size = torch.abs if self.measure == "mas" else torch.square
        (sizes,) = mean_sizes(
            self, weights.values(), islice(data, self.measured_batches), self.scores, [size]
        )
        return {name: sizes[weight] for name, weight in weights.items()}

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def extra_repr(self) -> str:
        return f"measure={self.measure}, strength={self.strength}, {super().extra_repr()}"


def _after_loading(method: Anchored, incompatible_keys: Any) -> None:
    method._follow_names()  # format 1 called a masked layer's parameter `weight`


class EWC(Anchored):
    """Importance is the mean square of each example's own gradient of the loss: the empirical Fisher.

    The options are `strength`, `decay`, `anchors`, `measured_batches` and `criterion`, as for `SI` and `MAS`.

    >>> method = sk.methods.EWC(nn.Linear(20, 4), strength=100)
    >>> method.learn([(torch.randn(32, 20), torch.randint(4, (32,)))])
    0
    """

    def __init__(self, model: nn.Module, head: nn.Module | None = None, **options: Any) -> None:
        super().__init__(model, head, measure="ewc", **options)


class SI(Anchored):
    """Importance is a weight's share of the fall in the loss, over its squared move plus `damping`."""

    def __init__(self, model: nn.Module, head: nn.Module | None = None, **options: Any) -> None:
        super().__init__(model, head, measure="si", **options)


class MAS(Anchored):
    """Importance is the mean size of each example's own gradient of the outputs' squared norm."""

    def __init__(self, model: nn.Module, head: nn.Module | None = None, **options: Any) -> None:
        super().__init__(model, head, measure="mas", **options)
