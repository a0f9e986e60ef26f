"""The little continual-learning problems that a meta-learner practises on."""

from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from ...runtime.checks import check_integer


class Episode(NamedTuple):
    """The trajectory `x` `(steps, ...)`, `y` `(steps,)` is learned in order; the outer batch tests it."""

    x: Tensor
    y: Tensor
    outer_x: Tensor
    outer_y: Tensor


class Episodes:
    """Draws episodes from a data set of `(input, label)`, following `torch.manual_seed`.

    A trajectory is `shots` examples of each of `classes` classes, class after class. The outer batch has
    `queries` other examples of each (with 0, the trajectory itself) and the remember set: `remember` examples
    of any class. With `apart`, the first half of the classes is kept for remembering, and the rest for
    trajectories.
    """

    def __init__(
        self,
        data: Dataset[Any],
        *,
        classes: int = 3,
        shots: int = 5,
        queries: int = 5,
        remember: int = 15,
        apart: bool = False,
    ) -> None:
        self.data, labels = data, _labels_of(data)
        self.shots, self.queries = check_integer("shots", shots, 1), check_integer("queries", queries, 0)
        self.remember = check_integer("remember", remember, 0)
        sorted_labels, self._rows = labels.sort(stable=True)
        present, counts = sorted_labels.unique_consecutive(return_counts=True)
        self.num_classes = int(present[-1]) + 1
        first = len(present) // 2 if apart else 0
        if apart and not first:
            raise ValueError("apart needs at least two classes; got one")
        self.classes = check_integer("classes", classes, 1, len(present) - first)
        self._starts, self._counts = (counts.cumsum(0) - counts)[first:], counts[first:]
        self._remembered = int(self._starts[0]) if apart else len(labels)
        self._most = int(self._counts.max())
        if (fewest := int(self._counts.min())) < self.shots + self.queries:
            label = int(present[first:][self._counts.argmin()])
            raise ValueError(
                f"each class needs shots + queries = {self.shots + self.queries} examples; "
                f"class {label} has {fewest}"
            )

    def sample(self) -> Episode:
        """Draws the next episode."""
        device = self._rows.device
        chosen = torch.rand(len(self._counts), device=device).topk(self.classes).indices
        absent = torch.arange(self._most, device=device) >= self._counts[chosen, None]
        lots = torch.rand(self.classes, self._most, device=device).masked_fill_(absent, -1)
        places = self._starts[chosen, None] + lots.topk(self.shots + self.queries).indices
        trajectory = places[:, : self.shots].flatten()
        queried = places[:, self.shots :].flatten() if self.queries else trajectory
        remembered = torch.randint(self._remembered, (self.remember,), device=device)
        x, y = self._fetch(self._rows[torch.cat([trajectory, queried, remembered])])
        steps = len(trajectory)
        return Episode(x[:steps], y[:steps].long(), x[steps:], y[steps:].long())

    def _fetch(self, rows: Tensor) -> Any:
        if type(self.data) is TensorDataset:
            return self.data[rows]
        return default_collate([self.data[row] for row in rows.tolist()])


def check_episodes(episodes: object) -> None:
    if not isinstance(episodes, Episodes):
        raise TypeError(f"episodes must be Episodes(dataset, ...); got {type(episodes).__name__}")


def _labels_of(data: Dataset[Any]) -> Tensor:
    if not (isinstance(data, Dataset) and isinstance(data, Sized)) or isinstance(data, IterableDataset):
        raise TypeError(f"data must be a Dataset with a length, read by index; got {type(data).__name__}")
    if not len(data):
        raise ValueError("data must hold at least one example; got an empty Dataset")
    if not (isinstance(data[0], tuple | list) and len(data[0]) == 2):
        raise TypeError(f"data must give pairs, (input, label); got {data[0]!r:.80}")
    if type(data) is TensorDataset:
        labels = data.tensors[1]
    else:
        labels = default_collate([data[row][1] for row in range(len(data))])
    if not isinstance(labels, Tensor) or labels.dim() != 1 or labels.is_floating_point() or labels.min() < 0:
        raise ValueError(f"data must have one integer label an example, from 0; got {labels!r:.80}")
    return labels
