"""How a data set's examples became a network's inputs, so that new ones can be treated alike."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .dataset import Dataset, Examples, as_images
from .pictures import Look, read_pixels

Raw = Tensor | np.ndarray | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Preprocessing:
    """A `Dataset` without its examples, in the types of JSON."""

    classes: list[str]
    image_shape: tuple[int, int, int]
    mean: float
    deviation: float
    look: Look | None
    columns: tuple[list[float], list[float]] | None

    @classmethod
    def of(cls, data: Dataset) -> "Preprocessing":
        _, channels, height, width = data.train.images.shape
        return cls(
            data.classes, (channels, height, width), data.mean, data.deviation, data.look, data.columns
        )

    def blank_dataset(self) -> Dataset:
        """With one black image a class, which is enough to build a learner on."""
        count = len(self.classes)
        blank = Examples(torch.zeros(count, *self.image_shape, dtype=torch.uint8), torch.arange(count))
        return Dataset(blank, blank, self.classes, self.mean, self.deviation)

    def images(self, raw: Raw) -> Tensor:
        """`(count, *image_shape)`, as the data set holds its own: not yet normalised."""
        if isinstance(raw, Tensor):
            array = raw.numpy(force=True)
        elif isinstance(raw, np.ndarray):
            array = raw
        elif isinstance(raw, str) or not isinstance(raw, Sequence):
            raise TypeError(f"examples must be an array, a tensor or a list of files; got {raw!r:.80}")
        elif self.look is None:
            raise TypeError("this run was not trained on a folder of images, so examples must be an array")
        else:
            array = read_pixels([Path(each) for each in raw], self.look)
        images = as_images(array, "examples")
        if images.shape[1:] != self.image_shape:
            raise ValueError(f"examples must be a batch of shape {self.image_shape} each; got {array.shape}")
        if self.columns is not None:
            offsets, factors = map(np.array, self.columns)
            images = as_images((array - offsets) * factors, "examples")
        return images
