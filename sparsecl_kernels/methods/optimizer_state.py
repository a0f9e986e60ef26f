"""An optimiser's state as named tensors, which can be saved beside a model's."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer


def optimizer_state(optimizer: Optimizer, prefix: str) -> dict[str, Tensor]:
    states = optimizer.state_dict()["state"].items()
    return {f"{prefix}{number}.{name}": each for number, state in states for name, each in state.items()}


def load_optimizer_state(optimizer: Optimizer, tensors: Mapping[str, Tensor], prefix: str) -> None:
    """From those of `tensors` whose names have the prefix."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states: dict[int, dict[str, Tensor]] = {}
    for key in [key for key in tensors if key.startswith(prefix)]:
        number, name = key.removeprefix(prefix).split(".")
        saved, parameter = tensors[key], parameters[int(number)]
        # A fused optimiser takes a moment to be laid out as its parameter is.
        like = parameter if saved.dim() and saved.shape == parameter.shape else saved
        states.setdefault(int(number), {})[name] = torch.empty_like(like).copy_(saved)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
