"""Data sets, scenarios and the runner behind `sparsecl run`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from .run.trained import TrainedModel


def load_run(
    folder: str | os.PathLike[str],
    model: Callable[..., nn.Module] | None = None,
    *,
    device: torch.device | str = "cpu",
) -> "TrainedModel":
    """Loads the model that `sparsecl run` left in `folder`, with its class names and its preprocessing.

    The result has `classify(examples, task=None)`, which gives class names; `inputs(examples, task=None)`,
    which gives a normalised batch `(count, channels, height, width)`; the `model` itself, in evaluation mode;
    `classes`; and `needs_task`. The run's data are not needed. If it had `--model module:function`, pass that
    function as `model`, since loading never imports code that a file names.
    """
    from .run.trained import TrainedModel  # with Pillow and pydantic, which importing the package leaves out

    return TrainedModel.load(Path(folder), model, torch.device(device))
