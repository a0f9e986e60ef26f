"""Training data as a few held-out batches and an endless stream of the rest."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, count, cycle, islice
from typing import Any

from .batches import Data, check_data

_MOST_HELD_OUT = 8
_BATCHES_TO_EACH_HELD_OUT = 8


class Feed:
    """Every rank holds out the same batches of a sequence, and shuffles the rest in an order of its own.

    Other iterables are read in their own order, and their first batches are held out. If they can be read
    only once, their batches are kept for the passes that follow. With one batch alone, it serves both ends.
    """

    def __init__(self, data: Data, seed: int, rank: int) -> None:
        check_data(data)
        self._data: Any = data
        self._seed, self._rank = seed, rank
        enough = _MOST_HELD_OUT * _BATCHES_TO_EACH_HELD_OUT
        if not isinstance(data, Sequence):
            self._rest = iter(data)
            self._start = list(islice(self._rest, enough))
            if len(self._start) == enough:
                self.held_out = self._start[:_MOST_HELD_OUT]
                return
            self._data = self._start
        if not len(self._data):
            raise ValueError("data must hold at least one batch; got none")
        places = random.Random(seed).sample(range(len(self._data)), len(self._data))
        held = min(max(len(places) // _BATCHES_TO_EACH_HELD_OUT, 1), _MOST_HELD_OUT)
        self.held_out = [self._data[place] for place in places[:held]]
        self._places = places[held:] or places

    def training(self, done: int) -> Iterator[Any]:
        """The batches that follow the first `done`."""
        if isinstance(self._data, Sequence):
            return map(
                self._data.__getitem__, islice(chain.from_iterable(map(self._order, count())), done, None)
            )
        first = chain(self._start[_MOST_HELD_OUT:], self._rest)
        return islice(cycle(first) if self._rest is self._data else chain(first, self._again()), done, None)

    def _order(self, epoch: int) -> list[int]:
        return random.Random(f"{self._seed} {self._rank} {epoch}").sample(self._places, len(self._places))

    def _again(self) -> Iterator[Any]:
        while True:
            batches = islice(self._data, _MOST_HELD_OUT, None)
            if (first := next(batches, None)) is None:
                raise ValueError("data gave no batch when it was read again; pass a list or an iterator")
            yield from chain([first], batches)
