"""A labelled data set in memory."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_VALIDATION_SHARE = 6  # one in so many: 10,000 of MNIST's 60,000
_ROWS_AT_ONCE = 4096
_OTHER_SCALE = 100  # as when only one part was divided by 255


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
    """`mean` and `deviation` are those of all training pixels, and `classes` names the labels."""

    train: Examples
    test: Examples
    classes: list[str]
    mean: float
    deviation: float

    @classmethod
    def from_arrays(
        cls, source: object, x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
    ) -> "Dataset":
        """Checks what was read from `source`. Labels may be any values that sort, or one-hot rows."""
        images = (
            _images(x_train, f"{source}: the training images"),
            _images(x_test, f"{source}: the test images"),
        )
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
        classes = np.unique(named[0])
        if strangers := set(np.unique(named[1]).tolist()) - set(classes.tolist()):
            raise ValueError(f"{source}: the test label {min(strangers)!r} has no training image")
        if len(classes) < 2:
            raise ValueError(f"{source} must have at least two classes; got only {classes[0]}")
        train, test = (
            Examples(x, torch.from_numpy(np.searchsorted(classes, y)))
            for x, y in zip(images, named, strict=True)
        )
        return cls(train, test, list(map(str, classes)), *_moments(train.images))

    def for_validation(self) -> "Dataset":
        """The same, tested on a fixed sixth of the training examples and trained on the rest."""
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(self.train)))
        held = -(-len(order) // _VALIDATION_SHARE)
        return replace(self, train=self.train[order[held:]], test=self.train[order[:held]])


def _images(array: np.ndarray, what: str) -> Tensor:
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


def _labels(array: np.ndarray, what: str) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.ndim != 1 or (array.dtype.kind == "f" and not (array == array.round()).all()):
        raise ValueError(f"{what} must name one class an image; got {array.dtype} of shape {array.shape}")
    return array


def _moments(images: Tensor) -> tuple[float, float]:
    """By NumPy, whose sums do not depend on the number of threads."""
    parts = [part.numpy() for part in images.split(_ROWS_AT_ONCE)]
    mean = sum(float(part.sum(dtype=np.float64)) for part in parts) / images.numel()
    variance = sum(float(np.square(part - np.float32(mean)).sum(dtype=np.float64)) for part in parts)
    return mean, (variance / images.numel()) ** 0.5 or 1.0
