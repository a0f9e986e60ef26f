"""A model's inputs, seen as a batch of samples, and its outputs, joined again from parts of that batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import check_tensor
from ...runtime.torch_compat import tree_flatten, tree_unflatten


@dataclass(frozen=True)
class Samples:
    """A call's arguments. Each tensor has the samples first, or is a scalar or one row that all share."""

    leaves: list[Any]
    spec: Any
    places: list[int]  # of the leaves that have a row for each sample

    @classmethod
    def of(cls, inputs: Sequence[Any], named: dict[str, Any]) -> "Samples":
        leaves, spec = tree_flatten((tuple(inputs), named))
        for leaf in filter(torch.is_tensor, leaves):
            check_tensor("x", leaf)
        lengths = {
            place: len(leaf) for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.dim()
        }
        if not lengths:
            raise TypeError(
                f"x must be a tensor with the samples first, or hold one; got {inputs or named!r:.80}"
            )
        count, *others = sorted(set(lengths.values()) - {1}) or [1]
        if others:
            shapes = [tuple(leaves[place].shape) for place in lengths]
            raise ValueError(
                f"each input must have the samples first, or one row for all; got shapes {shapes}"
            )
        return cls(leaves, spec, [place for place, length in lengths.items() if length == count])

    @property
    def tensors(self) -> list[Tensor]:
        """Those that have a row for each sample."""
        return [self.leaves[place] for place in self.places]

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: slice | Tensor) -> "Samples":
        return self.holding([each[index] for each in self.tensors])

    def holding(self, tensors: Sequence[Tensor]) -> "Samples":
        """With others in place of its `tensors`."""
        given = dict(zip(self.places, tensors, strict=True))
        return replace(self, leaves=[given.get(place, leaf) for place, leaf in enumerate(self.leaves)])

    def cloned(self) -> "Samples":
        """Free of any graph, and of inference mode."""
        return replace(
            self, leaves=[each.detach().clone() if torch.is_tensor(each) else each for each in self.leaves]
        )

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tree_unflatten(self.leaves, self.spec)


def taken_apart(output: Any, samples: int) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """An output's tensors, and a function that builds the same kind of output from others."""
    leaves, spec = tree_flatten(output)
    for leaf in leaves:
        if leaf is not None and not (torch.is_tensor(leaf) and leaf.shape[:1] == (samples,)):
            got = f"shape {tuple(leaf.shape)}" if torch.is_tensor(leaf) else f"a {type(leaf).__name__}"
            raise ValueError(
                "with a task for each sample, every output must be a tensor with the samples first, so ask "
                f"the model for no loss and no cache; got {got} for {samples} of them"
            )

    def rebuilt(tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        return tree_unflatten([None if leaf is None else next(given) for leaf in leaves], spec)

    return [leaf for leaf in leaves if leaf is not None], rebuilt


def logits_of(output: Any) -> Tensor:
    """The output itself, its `logits` or the first of a tuple."""
    found = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    found = found[0] if isinstance(found, tuple | list) and found else found
    if not (isinstance(found, Tensor) and found.dim() > 1):
        raise TypeError(
            "to infer a task, the model must return (samples, ..., outputs): as a tensor, as its `logits` or "
            f"first in a tuple; got {type(output).__name__}. Or give the task"
        )
    return found
