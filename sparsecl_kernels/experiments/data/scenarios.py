"""Sequences of tasks. Each task is a view of one data set, made when it is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...methods.batches import Batch
from ...runtime.checks import check_choice
from ..public_data import SOURCES, find_omniglot, load_public
from .augmentation import Augmentation
from .dataset import Dataset, Examples
from .omniglot import ALL, load_omniglot
from .own_data import load_own
from .sequences import make_sequences

_KINDS = "permuted", "split", "incremental", "rotated"
OMNIGLOT_SIDES = {"omniglot": 28, "omniglot-84": 84}


class Episodic(NamedTuple):
    ways: int
    shots: int


FEW_SHOT = {
    f"omniglot-{ways}-way-{shots}-shot": Episodic(ways, shots) for ways in (5, 20) for shots in (1, 5)
}
_EPISODES = 1000
SCENARIOS = (
    *SOURCES,
    *(f"{kind}-{name}" for kind in _KINDS for name in SOURCES),
    "whole",
    *_KINDS,
    *OMNIGLOT_SIDES,
    *FEW_SHOT,
    "sequences",
)
_DEGREES = 10  # from one rotated task to the next


def derived_seed(*keys: int) -> int:
    """Unrelated for any two lists of keys, so runs with neighbouring seeds share nothing."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0] >> np.uint64(1))


@dataclass(frozen=True)
class View:
    """Some rows of a data set as a task shows them: normalised float32 images, and labels from 0.

    Pixel i of each channel comes from `pixels[i]`, or is black where that is negative.
    """

    dataset: Dataset
    examples: Examples
    rows: Tensor
    first_label: int
    pixels: Tensor | None
    device: torch.device
    augmentation: Augmentation = Augmentation()  # noqa: RUF009
    channels_last: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, count: int, seed: int) -> "View":
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return replace(self, rows=self.rows[order[:count]])

    def in_order(self, size: int) -> Iterator[Batch]:
        return self._gathered(iter(self.rows.split(size)))

    def shuffled(self, size: int, steps: int) -> Iterator[Batch]:
        """`steps` full batches, from as many passes as that takes. The order follows `torch.manual_seed`."""
        passes = [torch.randperm(len(self)) for _ in range(-(-size * steps // len(self)))]
        return self._gathered(iter(self.rows[torch.cat(passes)[: size * steps]].split(size)))

    def _gathered(self, batches: Iterator[Tensor]) -> Iterator[Batch]:
        shape, labels = self.examples.images.shape[1:], self.examples.labels - self.first_label
        images, mean, deviation = self.examples.images.flatten(1), self.dataset.mean, self.dataset.deviation
        pixels = None if self.pixels is None else self.pixels.clamp_min(0).to(self.device)
        black = None if self.pixels is None or self.pixels.min() >= 0 else (self.pixels < 0).to(self.device)
        for rows in batches:
            x = images.index_select(0, rows).to(self.device)
            if pixels is not None:
                x = x.view(-1, len(pixels))
                x = x.gather(1, pixels.expand_as(x))  # twice as fast as index_select
            if black is not None:
                x.masked_fill_(black, 0)
            x = x.float().sub_(mean).mul_(1 / deviation).view(-1, *shape)
            x = self.augmentation(x)
            x = x.contiguous(memory_format=torch.channels_last) if self.channels_last else x
            yield x, labels.index_select(0, rows).to(self.device)


@dataclass(frozen=True)
class Task:
    """Label i of this task is the data set's class `classes[i]`."""

    number: int
    classes: range
    train: View
    test: View


class Scenario:
    """`kind` is "permuted", "split", "rotated", "incremental", or "" for the whole data set as one task.

    Incremental tasks are split ones that keep the data set's labels. `earlier` holds other classes. A kind
    may also be a name in `FEW_SHOT`, whose tasks are episodes: a few classes at random, labelled from 0.
    """

    def __init__(
        self,
        kind: str,
        dataset: Dataset,
        tasks: int | None,
        seed: int,
        device: torch.device,
        earlier: Examples | None = None,
    ) -> None:
        self.earlier = earlier
        self.kind, self.dataset, self.seed, self.device = kind, dataset, seed, device
        self.image_shape = dataset.train.images.shape[1:]
        self.features = math.prod(self.image_shape)
        classes = len(dataset.classes)
        groups = classes // 5 if classes > 20 else classes // 2
        usual, most = {
            "": (1, 1),
            "permuted": (10, math.inf),
            "split": (groups, classes // 2),
            "incremental": (groups, classes),
            "rotated": (360 // _DEGREES, 360 // _DEGREES),
            **dict.fromkeys(FEW_SHOT, (_EPISODES, math.inf)),
        }[kind]
        self.tasks = usual if tasks is None else tasks
        if not 1 <= self.tasks <= most:
            allowed = "at least 1" if most == math.inf else f"between 1 and {most}" if most > 1 else "1"
            raise ValueError(f"--tasks must be {allowed} for this scenario; got {self.tasks}")
        if kind == "rotated" and min(self.image_shape[1:]) == 1:
            raise ValueError("a rotated scenario needs images; these data are flat")
        self.num_classes = -(-classes // self.tasks) if kind == "split" else classes  # of the largest task
        if kind in FEW_SHOT:
            self.num_classes = FEW_SHOT[kind].ways
            if self.num_classes > classes:
                raise ValueError(f"{kind} needs {self.num_classes} classes to test on; there are {classes}")
        for number in range(self.tasks if kind in ("split", "incremental") else 0):
            if not len((task := self.task(number)).train) or not len(task.test):
                names = ", ".join(dataset.classes[label] for label in self.new_classes(number))
                raise ValueError(f"the task of classes {names} needs both training and test images")

    @classmethod
    def named(
        cls, name: str, data: Path | None, tasks: int | None, seed: int, device: torch.device, validate: bool
    ) -> "Scenario":
        check_choice("--scenario", name, SCENARIOS)
        if name in OMNIGLOT_SIDES:
            dataset, earlier = load_omniglot(find_omniglot(data), OMNIGLOT_SIDES[name], tasks, seed, validate)
            return cls("incremental", dataset, len(dataset.classes), seed, device, earlier)
        if name in FEW_SHOT:
            dataset, earlier = load_omniglot(
                find_omniglot(data), OMNIGLOT_SIDES["omniglot"], ALL, seed, validate
            )
            return cls(name, dataset, tasks, seed, device, earlier)
        if name == "sequences":
            dataset, tasks = make_sequences(tasks, derived_seed(seed, validate))
            return cls("incremental", dataset, tasks, seed, device)
        kind, _, source = ("", "", name) if name in SOURCES else name.partition("-")
        dataset = load_public(source, data) if source else load_own(data)
        kind = "" if kind == "whole" else kind
        return cls(kind, dataset.for_validation() if validate else dataset, tasks, seed, device)

    @property
    def has_neighbours(self) -> bool:
        """Whether its inputs are pictures, which can be moved and mirrored."""
        return self.kind != "permuted" and min(self.image_shape[1:]) > 1

    def new_classes(self, number: int) -> range:
        """Those of which a task has examples."""
        count = len(self.dataset.classes)
        if self.kind in ("split", "incremental"):
            return range(count * number // self.tasks, count * (number + 1) // self.tasks)
        return range(count)

    def task(self, number: int) -> Task:
        if self.kind in FEW_SHOT:
            return self._episode(number, *FEW_SHOT[self.kind])
        classes = self.new_classes(number)
        labels = range(len(self.dataset.classes)) if self.kind == "incremental" else classes
        pixels = self._pixels(number)

        def view(examples: Examples) -> View:
            rows = ((examples.labels >= classes.start) & (examples.labels < classes.stop)).nonzero()[:, 0]
            return View(self.dataset, examples, rows, labels.start, pixels, self.device)

        return Task(number, labels, view(self.dataset.train), view(self.dataset.test))

    def _episode(self, number: int, ways: int, shots: int) -> Task:
        generator = torch.Generator().manual_seed(derived_seed(self.seed, number))
        classes = torch.randperm(len(self.dataset.classes), generator=generator)[:ways]

        def view(examples: Examples, most: int | None) -> View:
            found = [(examples.labels == each).nonzero()[:, 0] for each in classes]
            rows = [each[torch.randperm(len(each), generator=generator)[:most]] for each in found]
            labels = torch.cat([torch.full_like(each, label) for label, each in enumerate(rows)])
            return self.whole(Examples(examples.images[torch.cat(rows)], labels))

        return Task(number, range(ways), view(self.dataset.train, shots), view(self.dataset.test, None))

    def whole(self, examples: Examples) -> View:
        """All of them, in their order and with their own labels."""
        return View(self.dataset, examples, torch.arange(len(examples)), 0, None, self.device)

    def _pixels(self, number: int) -> Tensor | None:
        _, height, width = self.image_shape
        if self.kind == "permuted":
            generator = torch.Generator().manual_seed(derived_seed(self.seed, number))
            return torch.randperm(height * width, generator=generator)
        return _rotation(height, width, _DEGREES * number) if self.kind == "rotated" else None


def over_own_data(name: str) -> str:
    """The scenario that makes the same kind of tasks from the user's data."""
    kind = name.partition("-")[0]
    return kind if kind in _KINDS else "whole"


def _rotation(height: int, width: int, degrees: float) -> Tensor:
    """Anticlockwise about the centre, to the nearest pixel."""
    sine, cosine = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    middle = (height - 1) / 2, (width - 1) / 2
    down, right = torch.arange(height)[:, None] - middle[0], torch.arange(width) - middle[1]
    row = (middle[0] + cosine * down + sine * right).round().long()
    column = (middle[1] - sine * down + cosine * right).round().long()
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return torch.where(inside, row * width + column, -1).flatten()
