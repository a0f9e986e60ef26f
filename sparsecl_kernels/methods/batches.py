"""A task's data as batches that can be gone through again and again, and accuracy over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..runtime.checks import check_integer

Batch = tuple[Tensor, Tensor]
Data = Dataset[Any] | Iterable[Sequence[Tensor]]

_EMPTY = "data must hold at least one example; got none"


class Batches:
    """`(inputs, targets)` on `device`. A `Dataset` is shuffled and cut to `size`; other data come batched."""

    def __init__(self, data: Data, size: int, device: torch.device) -> None:
        self.size, self.device = check_integer("batch_size", size, 1), device
        if isinstance(data, Iterator | Tensor | str) or not isinstance(data, Dataset | Iterable):
            raise TypeError(
                "data must be a Dataset, a DataLoader or a list of batches, which can be read more than "
                f"once; got {type(data).__name__}"
            )
        if _has_length(data) and not len(data):  # type: ignore[arg-type]
            raise ValueError(_EMPTY)
        if isinstance(data, Dataset) and type(data) is not TensorDataset:
            data = DataLoader(data, size, shuffle=not isinstance(data, IterableDataset))
        self._data: Any = data

    def __iter__(self) -> Iterator[Batch]:
        batches, empty = self._data, True
        if isinstance(batches, TensorDataset):  # a DataLoader would fetch each example by itself
            batches = map(batches.__getitem__, torch.randperm(len(batches)).split(self.size))
        for batch in batches:
            if not (isinstance(batch, Sequence) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
                raise TypeError(f"data must give pairs of tensors, (inputs, targets); got {batch!r:.80}")
            empty = False
            yield batch[0].to(self.device), batch[1].to(self.device)
        if empty:
            raise ValueError(_EMPTY)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        if isinstance(self._data, TensorDataset):
            return -(-len(self._data) // self.size)
        return len(self._data) if _has_length(self._data) else sum(1 for _ in self)

    def repeated(self, steps: int) -> Iterator[Batch]:
        """So many batches, from as many passes as that takes."""
        return islice((batch for _ in range(steps) for batch in self), steps)


def _has_length(data: Data) -> bool:
    """A `DataLoader` claims one even over a stream."""
    return isinstance(data, Sized) and (not isinstance(data, DataLoader) or isinstance(data.dataset, Sized))


@torch.no_grad()
def accuracy(classifier: Callable[[Tensor], Tensor], batches: Batches) -> float:
    hits = []
    for x, labels in batches:
        predicted = classifier(x).argmax(1)
        if labels.is_floating_point() or labels.shape != predicted.shape:
            raise ValueError(
                f"accuracy needs class numbers of shape {tuple(predicted.shape)} as targets; "
                f"got {labels.dtype} of shape {tuple(labels.shape)}"
            )
        hits.append((predicted == labels).flatten())
    return float(torch.cat(hits).cpu().double().mean())
