"""Unlabelled data: what a batch is, how a model is called on one, and which positions are padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.torch_compat import tree_map_only

Data = Iterable[Tensor | Mapping[str, Any] | Sequence[Any]]

_MASKS = ("attention_mask", "decoder_attention_mask")


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: object, device: torch.device) -> "Batch":
        if isinstance(given, Tensor):
            given = (given,)
        if isinstance(given, Mapping):
            inputs: Any = (), dict(given)
        elif isinstance(given, tuple | list) and not all(isinstance(each, str) for each in given):
            inputs = tuple(given), {}
        else:
            raise TypeError(
                "each batch of data must be a tensor, a mapping of named inputs or a tuple of positional "
                f"ones; got {given!r:.80}"
            )
        return cls(*inputs).to(device)

    def to(self, device: torch.device) -> "Batch":
        return Batch(*tree_map_only(Tensor, lambda tensor: tensor.to(device), (self.args, self.kwargs)))

    def through(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def rows(self, tensor: Tensor) -> Tensor:
        """`(..., features)` as `(rows, features)`, less the positions where an attention mask is 0."""
        rows = tensor.reshape(-1, tensor.shape[-1])
        real = self.real(tensor.shape[:-1])
        return rows if real is None else rows[real.flatten()]

    def real(self, positions: Sequence[int]) -> Tensor | None:
        """Which of these positions are no padding, or None for all. A mask is matched by its shape."""
        found = [
            laid.bool()
            for name, mask in self.kwargs.items()
            if name in _MASKS and isinstance(mask, Tensor) and mask.dim() == 2
            for laid in [each for each in (mask, mask.T, mask.flatten()) if each.shape == positions][:1]
        ]
        real = torch.stack(found).all(0) if found else None
        return None if real is None or real.all() else real


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def check_data(data: object) -> None:
    if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise TypeError(
            f"data must be an iterable of batches; got {type(data).__name__}. Put a single batch in a list"
        )


def batches_of(data: Data, device: torch.device) -> Iterator[Batch]:
    """One pass over `data`, which must not be empty."""
    check_data(data)
    empty = True
    for given in data:
        empty = False
        yield Batch.of(given, device)
    if empty:
        raise ValueError("data must hold at least one batch; got none")
