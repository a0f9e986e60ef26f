"""Selfless Sequential Learning (Aljundi et al., 2019): sparse activity leaves room for later tasks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...runtime.checks import check_choice, checked_list, checked_positive
from ...runtime.precision import widened
from ...surgery.calling import evaluating
from ..batches import Batches, Data, Inputs
from ..per_example.gradients import differentiable_in_evaluation
from .importance import Anchored

# With the usual strength of each.
REGULARISERS = {
    "slnid": 1e-4,
    "slni": 1e-4,
    "snid": 5e-5,
    "sni": 5e-5,
    "l1": 1e-3,
    "decov": 1e-3,
    "l1-weights": 2e-5,
    "none": 0.0,
}
DISCOUNTS = "max", "sum"
_RELUS = {torch.relu, torch.relu_, nn.functional.relu, Tensor.relu, Tensor.relu_}
_WIDTHS_PER_DEVIATION = 6


class Selfless(Anchored):
    """An importance method, `measure`, with `inhibition` times a `regulariser` on the hidden activity.

    "sni" penalises every pair of units that are active together, and "slni" only neighbours. "snid" and
    "slnid" spare the units that earlier tasks rely on, by the "max" or "sum" of a pair's importances. "l1",
    "decov", "l1-weights" and "none" are for comparison.

    The activity is the output of every ReLU, module or function, or else of the modules in `layers`. The
    units of an image are its channels.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        measure: str = "mas",
        regulariser: str = "slnid",
        inhibition: float | None = None,
        discount: str = "max",
        layers: Iterable[nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, head, measure=measure, **options)
        check_choice("regulariser", regulariser, REGULARISERS)
        check_choice("discount", discount, DISCOUNTS)
        self.regulariser, self.discount = regulariser, discount
        usual = REGULARISERS[regulariser]
        self.inhibition = checked_positive(
            "inhibition", usual if inhibition is None else inhibition, or_zero=True
        )
        self._l1 = self.inhibition if regulariser == "l1-weights" else 0.0
        self._layers = None if layers is None else checked_list("layers", layers)
        if not set(self._layers or ()) <= set(model.modules()):
            raise ValueError("layers must be modules of the model")
        self._couplings: dict[int, tuple[Tensor | None, Tensor]] = {}

    def batch_loss(self, x: Inputs, y: Tensor) -> Tensor:
        if self.regulariser in ("none", "l1-weights"):
            return super().batch_loss(x, y)
        with self._watching() as activities:
            loss = super().batch_loss(x, y)
        for place, activity in enumerate(activities):
            loss = loss.add(self.regularisation(_as_rows(activity), place), alpha=self.inhibition)
        return loss

    def regularisation(self, activity: Tensor, place: int = 0) -> Tensor:
        """Of `(examples, units)`, from the hidden layer at `place`."""
        if self.regulariser == "l1":
            return activity.abs().sum() / len(activity)
        if self.regulariser == "decov":
            centred = activity - activity.mean(0)
            return (centred.T @ centred / len(activity)).triu(1).square().sum()
        if self.regulariser == "sni":
            return (activity.sum(1).square().sum() - activity.square().sum()) / len(activity)
        return (activity * (activity @ self._coupling(activity, place))).sum() / len(activity)

    @torch.no_grad()
    def active_shares(self, data: Data, task: int | None = None) -> list[float]:
        """For each hidden layer, the share of its units that are not zero, on average over the examples."""
        counts = []
        with evaluating(self):
            for x, _ in self.batches(data):
                with self._watching() as activities:
                    self(x, task)
                counts.append(
                    torch.tensor([[int(each.count_nonzero()), each.numel()] for each in activities])
                )
        active, in_all = torch.stack(counts).sum(0).double().T
        return (active / in_all).tolist()

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        sizes = self._unit_importances(data) if self.regulariser in ("snid", "slnid") else []
        super().consolidate(data, validation)
        for place, new in enumerate(sizes):
            self.memory[f"units.{place}"] = new + self.memory.tensors.get(f"units.{place}", 0)

    @torch.enable_grad()
    def _unit_importances(self, data: Batches | None) -> list[Tensor]:
        """The mean size of the score's gradient at each unit, before its ReLU."""
        if data is None:
            raise ValueError(f"{self.regulariser} measures importance on data; pass the task's to end_task")
        sums, count = dict[int, Any](), 0
        for x, y in islice(data, self.measured_batches):
            with differentiable_in_evaluation(self), self._watching() as activities:
                outputs = self(x)
            live = [each for each in activities if each.requires_grad]
            grads = torch.autograd.grad(self.scores(outputs, y).sum(), live, materialize_grads=True)
            found = dict(zip(live, grads, strict=True))
            for place, each in enumerate(activities):
                sizes = _as_rows((found.get(each, 0) * each.detach().sign()).abs())
                sums[place] = sums.get(place, 0) + sizes.sum(0)
            count += len(x)
        return [each / count for each in sums.values()]

    def _coupling(self, activity: Tensor, place: int) -> Tensor:
        """How much each pair of units inhibit each other. It changes only with the units' importances."""
        importance, width = self.memory.tensors.get(f"units.{place}"), activity.shape[1]
        made_from, coupling = self._couplings.get(place, (None, None))
        like = None if coupling is None else (len(coupling), coupling.device, coupling.dtype)
        if (
            coupling is None
            or made_from is not importance
            or like != (width, activity.device, activity.dtype)
        ):
            exponent = activity.new_zeros(width, width)
            if self.regulariser in ("slni", "slnid"):
                line = torch.arange(width, device=activity.device) * (_WIDTHS_PER_DEVIATION / width)
                exponent += (line[:, None] - line).square() / 2
            if importance is not None:
                exponent += (torch.maximum if self.discount == "max" else torch.add)(
                    importance[:, None], importance
                )
            # Subnormal factors would slow every product, and change nothing.
            coupling = exponent.neg().exp().masked_fill_(exponent > 40, 0).fill_diagonal_(0)
            self._couplings[place] = importance, coupling
        return coupling

    @contextmanager
    def _watching(self) -> Iterator[list[Tensor]]:
        activities: list[Tensor] = []
        with ExitStack() as stack:
            if self._layers is None:
                stack.enter_context(_AfterReLU(activities.append))
            for layer in self._layers or ():
                stack.enter_context(layer.register_forward_hook(lambda _, x, y: activities.append(y)))
            yield activities
        if not activities:
            raise ValueError("the model calls no ReLU; pass the modules that give its activity as layers")


class _AfterReLU(TorchFunctionMode):
    def __init__(self, take: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.take = take

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _RELUS:
            self.take(result)
        return result


def _as_rows(activity: Tensor) -> Tensor:
    """Each position in an image or a sequence counts as an example."""
    if activity.dim() != 2:
        activity = activity.movedim(1, -1) if activity.dim() > 3 else activity
        activity = activity.reshape(-1, activity.shape[-1])
    return widened(activity)
