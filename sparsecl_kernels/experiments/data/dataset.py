"""A labelled data set in memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .pictures import Look

_VALIDATION_SHARE = 6  # one in so many: 10,000 of MNIST's 60,000
_ROWS_AT_ONCE = 4096
_OTHER_SCALE = 100  # as when only one part was divided by 255
_MOST_LISTED = 20


@dataclass(frozen=True)
class Examples:
    """`images` is `(count, channels, height, width)`, uint8 or float32, and `labels` count from 0."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])


@dataclass(frozen=True)
class Dataset:
    """`mean` and `deviation` are those of all training pixels, and `classes` names the labels.

    `notes` are sentences for the user about how the data were read. `look` is what image files became, and
    `columns` has the offset and the factor of each column of a table that was standardised.
    """

    train: Examples
    test: Examples
    classes: list[str]
    mean: float
    deviation: float
    notes: tuple[str, ...] = ()
    look: Look | None = None
    columns: tuple[list[float], list[float]] | None = None

    @classmethod
    def from_arrays(
        cls, source: object, x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
    ) -> "Dataset":
        """Checks what was read from `source`. Labels may be whole numbers, names or one-hot rows."""
        images = [
            as_images(x_train, f"{source}: the training images"),
            as_images(x_test, f"{source}: the test images"),
        ]
        named = (
            _labels(y_train, f"{source}: the training labels"),
            _labels(y_test, f"{source}: the test labels"),
        )
        if images[0].shape[1:] != images[1].shape[1:]:
            raise ValueError(
                f"{source}: training images are {x_train.shape[1:]}, and test images {x_test.shape[1:]}"
            )
        reaches = [max(-float(each.min()), float(each.max())) for each in images]
        if 0 < _OTHER_SCALE * min(reaches) < max(reaches):
            raise ValueError(
                f"{source}: training pixels reach {reaches[0]:g} and test pixels {reaches[1]:g}; "
                "scale both alike"
            )
        for part, x, y in zip(("training", "test"), images, named, strict=True):
            if len(x) != len(y):
                raise ValueError(f"{source} has {len(x)} {part} images and {len(y)} labels for them")
        classes = _classes(source, *named)
        number_of, notes, columns = {name: number for number, name in enumerate(classes)}, [], None
        if x_train.ndim == 2 and _has_dwarfed_columns(x_train):
            mean, deviation = x_train.mean(0, np.float64), x_train.std(0, np.float64)
            scale = np.where(np.ptp(x_train.astype(np.float64), axis=0) > 0, deviation, np.inf)
            images = [as_images((x - mean) / scale, f"{source}: the columns") for x in (x_train, x_test)]
            columns = mean.tolist(), (1 / scale).tolist()
            notes.append("Its columns are on different scales, so each was standardised.")
        train, test = (
            Examples(x, torch.tensor([number_of[name] for name in y]))
            for x, y in zip(images, named, strict=True)
        )
        return cls(train, test, classes, *_moments(train.images), tuple(notes), columns=columns)

    def for_validation(self) -> "Dataset":
        """The same, tested on a fixed sixth of the training examples and trained on the rest."""
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(self.train)))
        held = -(-len(order) // _VALIDATION_SHARE)
        return replace(self, train=self.train[order[held:]], test=self.train[order[:held]])


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def _classes(source: object, train: list[str], test: list[str]) -> list[str]:
    """In the order of the numbers in their names, so that 2 comes before 10."""
    classes = sorted(set(train), key=_natural_order)
    negative = [name for name in {*train, *test} if re.fullmatch(r"-\d+", name)]
    if negative and classes != ["-1", "1"]:
        raise ValueError(
            f"{source}: the label {min(negative)} may be a class, or may mark examples that have none; "
            "remove those examples, or number the classes from 0"
        )
    if strangers := set(test) - set(classes):
        raise ValueError(f"{source}: the test label {min(strangers)} has no training image")
    if len(classes) < 2:
        raise ValueError(f"{source} must have at least two classes; got only {classes[0]}")
    return classes


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", "0" if name == "-1" else name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _has_dwarfed_columns(table: np.ndarray) -> bool:
    """Whether one scale for all would hide some. The faint columns of flat images are mostly blank."""
    low, high = table.min(0).astype(np.float64), table.max(0).astype(np.float64)
    varies = high > low
    dwarfed = varies & (4 * (high - low) < high.max() - low.min())
    blank = (table[:, dwarfed] == low[dwarfed]).mean(0) > 0.9
    return bool(2 * dwarfed.sum() >= varies.sum() > 0 or not blank.all())


def as_images(array: np.ndarray, what: str) -> Tensor:
    """`(count, channels, height, width)`, from rows, grey images, or channels first or last."""
    if array.dtype.kind not in "buif" or not 2 <= array.ndim <= 4 or not array.size:
        raise ValueError(
            f"{what} must be numbers with 2 to 4 dimensions; got {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 4 and array.shape[3] <= 4 < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    array = array.reshape(len(array), *[1] * (4 - array.ndim), *array.shape[1:])
    array = np.require(array, np.uint8 if array.dtype == np.uint8 else np.float32, ["C", "W"])
    if array.dtype != np.uint8 and not np.isfinite(array).all():
        raise ValueError(f"{what} must be finite; some are NaN or infinite")
    return torch.from_numpy(array)


def _labels(array: np.ndarray, what: str) -> list[str]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.ndim != 1 or (array.dtype.kind == "f" and not (array % 1 == 0).all()):
        raise ValueError(f"{what} must name one class an image; got {array.dtype} of shape {array.shape}")
    if array.dtype.kind == "S":
        return [each.decode(errors="replace") for each in array.tolist()]
    return [str(int(each) if isinstance(each, float) else each) for each in array.tolist()]


def _moments(images: Tensor) -> tuple[float, float]:
    """By NumPy, whose sums do not depend on the number of threads."""
    parts = [part.numpy() for part in images.split(_ROWS_AT_ONCE)]
    mean = sum(float(part.sum(dtype=np.float64)) for part in parts) / images.numel()
    variance = sum(float(np.square(part - np.float32(mean)).sum(dtype=np.float64)) for part in parts)
    return mean, (variance / images.numel()) ** 0.5 or 1.0
