"""Saved tensors that a freshly built module does not have yet."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.precision import sparing


class Memory(nn.Module):
    """A dict of tensors that is saved and moved with its owner, and loads whatever was saved in it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}
        self._place = torch.empty(0, device=device)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor.detach()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def group(self, name: str) -> dict[str, Tensor]:
        """The tensors called `name.KEY`, by key."""
        prefix = name + "."
        return {key[len(prefix) :]: each for key, each in self.tensors.items() if key.startswith(prefix)}

    def set_group(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        for key in self.group(name):
            del self.tensors[f"{name}.{key}"]
        for key, tensor in tensors.items():
            self[f"{name}.{key}"] = tensor

    def append(self, name: str, row: Tensor) -> None:
        """Makes `self[name]` a row longer, as for something of which each task has one."""
        self[name] = torch.cat([self[name], row[None]]) if name in self else row[None].clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Memory":
        self.tensors = {name: sparing(fn)(tensor) for name, tensor in self.tensors.items()}
        self._place = fn(self._place)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.tensors.items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        saved = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        assigned = metadata.get("assign_to_params_buffers") or self._place.is_meta
        device = None if assigned else self._place.device
        self.tensors = {name: tensor.to(device, copy=True) for name, tensor in saved.items()}
