"""Random crops and flips of a batch of training images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Augmentation(NamedTuple):
    """Moves each image by up to `crop` pixels along each axis, and with `flip` mirrors half of them."""

    crop: int = 0
    flip: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        if self.crop:
            windows = pad(images, (self.crop,) * 4, "replicate").unfold(2, height, 1).unfold(3, width, 1)
            down, right = torch.randint(2 * self.crop + 1, (2, count))
            images = windows[torch.arange(count), :, down, right]
        if self.flip:
            mirrored = torch.rand(count, 1, 1, 1).to(images.device) < 0.5
            images = torch.where(mirrored, images.flip(3), images)
        return images
