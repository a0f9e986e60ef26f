"""A model's inputs, seen as a batch of samples, and its outputs, joined again from parts of that batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.multitask.reference import samples_by_task
from ..runtime.checks import check_tensor, moved
from ..runtime.torch_compat import register_pytree_node, tree_flatten, tree_unflatten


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

    def __getitem__(self, index: slice | Tensor | None) -> "Samples":
        return self.holding([each[index] for each in self.tensors])

    def split(self, size: int) -> list["Samples"]:
        return [self[first : first + size] for first in range(0, len(self), size)]

    def to(self, device: torch.device) -> "Samples":
        return replace(
            self, leaves=[each.to(device) if torch.is_tensor(each) else each for each in self.leaves]
        )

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


# So that `torch.vmap` maps over the samples.
register_pytree_node(
    Samples, lambda samples: (samples.tensors, samples), lambda rows, like: like.holding(rows)
)

_LONE = "_"  # the column of an input that has no name


def columns_of(x: Tensor | Samples) -> dict[str, Tensor]:
    """A batch's inputs by name, each with a row for every sample, as they can be stored and joined."""
    if isinstance(x, Tensor):
        return {_LONE: x}
    named = x.arguments()[1]
    if odd := [name for name, each in named.items() if not torch.is_tensor(each) or not each.dim()]:
        raise TypeError(f"each input must be a tensor with the samples first, to be kept; {odd[0]} is not")
    return {name: each.expand(len(x), *each.shape[1:]) for name, each in named.items()}


def from_columns(columns: Mapping[str, Tensor]) -> Any:
    return columns[_LONE] if _LONE in columns else Samples.of((), dict(columns))


def checked_tasks(tasks: Tensor, x: Samples) -> Tensor:
    """A task for each sample, as int64 beside them."""
    check_tensor("task", tasks)
    if tasks.is_floating_point() or tasks.is_complex() or tasks.dtype is torch.bool:
        raise TypeError(f"task must hold integers; got {tasks.dtype}")
    if tasks.shape != (len(x),):
        raise ValueError(f"task must have shape ({len(x)},), one a sample; got {tuple(tasks.shape)}")
    if len(x) and x.tensors[0].is_meta:
        raise ValueError("x must have values, to be split by task; got one on the meta device")
    return moved("task", tasks, x.device).long()


def by_task(call: Callable[[int, Samples], Any], tasks: Tensor, x: Samples) -> Any:
    """The outputs of `call(task, its samples)`, joined in the order of `x`."""
    groups = list(samples_by_task(tasks))
    parts = [taken_apart(call(task, x[samples]), len(samples)) for task, samples in groups]
    back = torch.cat([samples for _, samples in groups]).argsort()
    return parts[0][1](
        [torch.cat(each)[back] for each in zip(*(tensors for tensors, _ in parts), strict=True)]
    )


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
            "the model must return (samples, ..., outputs): as a tensor, as its `logits` or "
            f"first in a tuple; got {type(output).__name__}"
        )
    return found
