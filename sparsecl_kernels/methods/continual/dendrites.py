"""Active Dendrites (Iyer et al., 2022): each task's mean input selects a sparse sub-network."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...nn.dendritic import DendriticLinear, gates_from
from ...surgery.calling import turn_at
from ..batches import Batches, Inputs, as_inputs
from ..interface import Criterion
from ..samples import columns_of
from .base import Continual

_EPS = 1e-8  # Adam's


class Dendrites(Continual):
    """Gates the `DendriticLinear` layers of `model`, which calls them without a context, by a prototype.

    That is the mean of a task's flattened inputs, so `begin_task` needs the data. Afterwards an example takes
    the nearest prototype, and no task need be given.

    Under one context c, a segment's gradient is always a multiple of c, and Adam moves it along sign(c). So a
    task trains just that distance, one number a segment, and `end_task` adds it to the segments. With
    `whole_segments` they are trained directly.
    """

    layer_kind: ClassVar[type[nn.Module]] = DendriticLinear

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        whole_segments: bool = False,
        criterion: Criterion = cross_entropy,
    ) -> None:
        super().__init__(model, head, criterion=criterion)
        self.layers: list[Any] = [each for each in model.modules() if isinstance(each, self.layer_kind)]
        if not self.layers:
            raise ValueError("model must have a DendriticLinear layer; got none")
        self.whole_segments = whole_segments
        self.distances = nn.ParameterList(
            nn.Parameter(each.segments.new_zeros(each.segments.shape[:2]), each.segments.requires_grad)
            for each in ([] if whole_segments else self.layers)
        )

    @property
    def prototypes(self) -> Tensor:
        """`(tasks, features)`, the open task's last."""
        if "prototypes" not in self.memory:
            raise ValueError("there is no context yet; call learn or begin_task first")
        return self.memory["prototypes"]

    def infer_tasks(self, x: Inputs) -> Tensor:
        """int64 `(batch,)`: for each example, the task whose prototype is nearest."""
        prototypes = self.prototypes.float()
        with torch.autocast(x.device.type, enabled=False):
            return torch.cdist(_flattened(x).detach().float(), prototypes).argmin(1)

    def task_parameters(self) -> list[nn.Parameter]:
        held = set() if self.whole_segments else {layer.segments for layer in self.layers}
        trained = [each for each in super().task_parameters() if each not in held]
        return trained + [each for each in self.distances if each.requires_grad]

    def optimizer(self, lr: float) -> Optimizer:
        """A distance's gradient is the sum of its segment's, and so is its `eps`."""
        distances, trained = set(self.distances), self.task_parameters()
        groups: list[dict[str, Any]] = [
            {"params": [each for each in trained if each not in distances]},
            {
                "params": [each for each in trained if each in distances],
                "eps": _EPS * self.prototypes.shape[1],
            },
        ]
        return torch.optim.Adam(groups, lr, eps=_EPS, fused=True)

    @torch.no_grad()
    def prepare(self, data: Batches | None) -> None:
        if data is None:
            raise ValueError("data must be given to begin_task, since its mean is the task's context")
        sums, counts = zip(
            *((_flattened(x).sum(0, dtype=torch.float64), len(x)) for x, _ in data), strict=True
        )
        prototype = (torch.stack(sums).sum(0) / sum(counts)).to(self.layers[0].segments.dtype)
        if wrong := {layer.context_features for layer in self.layers} - {len(prototype)}:
            raise ValueError(
                f"context_features must be {len(prototype)}, the size of an input; got {min(wrong)}"
            )
        self.memory.append("prototypes", prototype)
        for number in range(len(self.distances)):
            self.memory[f"responses.{number}"] = self.layers[number].responses(prototype)

    def outputs(self, x: Inputs, task: int | None) -> Tensor:
        chosen = self.infer_tasks(x) if task is None else task
        with turn_at(self.model):
            try:
                for number, layer in enumerate(self.layers):
                    layer.given_gates = self._gates(number, chosen)
                return super().outputs(x, task)
            finally:
                for layer in self.layers:
                    layer.given_gates = None

    def _gates(self, number: int, task: Tensor | int) -> Tensor:
        context, layer = self.prototypes[task], self.layers[number]
        if not self.task_is_open:
            return self.memory[f"gates.{number}"][task]
        if self.whole_segments:
            return gates_from(layer.responses(context))
        start = self.memory[f"responses.{number}"] if task == self.num_tasks else layer.responses(context)
        return gates_from(start + self.distances[number] * (context * self.prototypes[-1].sign()).sum())

    @torch.no_grad()
    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        for number, distance in enumerate(self.distances):
            self.layers[number].segments.addcmul_(distance[..., None], self.prototypes[-1].sign())
            distance.zero_()
        self.memory.set_group("responses", {})
        for number, layer in enumerate(self.layers):
            self.memory[f"gates.{number}"] = gates_from(layer.responses(self.prototypes))


def _flattened(x: Inputs) -> Tensor:
    """`(batch, features)`. Named inputs lie side by side, in the order of their names."""
    columns = columns_of(as_inputs(x, None))
    rows = [columns[name].unsqueeze(-1).flatten(1) for name in sorted(columns)]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)
