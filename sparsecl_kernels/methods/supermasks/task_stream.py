"""SupSup on a stream of batches that does not say where one task ends and the next begins."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...runtime.checks import checked_numbers
from ..batches import Batch
from .score_training import ScoreTrainer, usual_rate, warm_then_fall
from .supsup import SupSup

_STEPS_AT_ONCE = 20


class TaskStream:
    """Gives each new task in a stream a mask of its own, trained for one step at each of `rates`.

    A mask knows a batch if its loss there is below `log(num_classes)`, which is as well as one can guess
    without knowing the task. A batch that no finished mask knows begins a task. A task ends with its rates
    or, once it has learned to beat that loss clearly, at the first batch that it does not know. Batches of a
    finished task are passed over.
    """

    def __init__(self, supsup: SupSup, rates: Sequence[float] | None = None) -> None:
        if not isinstance(supsup, SupSup):
            raise TypeError(f"supsup must be a SupSup; got {type(supsup).__name__}")
        if supsup.task_is_open or supsup.num_classes < 2:
            raise ValueError("supsup must have two classes or more, and no open task")
        self.supsup = supsup
        self.rates = (
            warm_then_fall(peak=usual_rate(supsup.mode)) if rates is None else checked_numbers("rates", rates)
        )
        if not self.rates:
            raise ValueError("rates must hold at least one learning rate")
        self._guessing_loss = math.log(supsup.num_classes)
        self._trainer: ScoreTrainer | None = None
        self._steps, self._established = 0, False
        self._recent = supsup.num_tasks - 1  # the finished task that is tried first

    def feed(self, batches: Iterable[Batch]) -> None:
        """Learns from `(x, labels)` batches. The stream may go on in later calls."""
        stream = iter(batches)
        batch = next(stream, None)
        while batch is not None:
            if self._trainer is None and not self._is_known(*batch):
                self.supsup.begin_task()
                self._trainer, self._steps, self._established = ScoreTrainer(self.supsup), 0, False
            foreign = self._train(self._trainer, chain([batch], stream)) if self._trainer else None
            batch = foreign or next(stream, None)

    def close(self) -> None:
        """Ends the open task, if there is one. Call it when the stream is over."""
        if self._trainer is not None:
            self._recent, self._trainer = self.supsup.end_task(), None

    def state_dict(self) -> dict[str, Tensor]:
        """With the `SupSup`'s own, all that is needed to go on."""
        squares = self._trainer.squares if self._trainer else []
        progress = torch.tensor([self._steps, self._established, self._recent])
        return {"progress": progress} | {f"squares.{index}": each for index, each in enumerate(squares)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load the `SupSup`'s first."""
        self._steps, established, self._recent = state["progress"].tolist()
        self._established = bool(established)
        self._trainer = ScoreTrainer(self.supsup) if self.supsup.task_is_open else None
        for index, square in enumerate(self._trainer.squares if self._trainer else []):
            square.copy_(state[f"squares.{index}"])

    def _train(self, trainer: ScoreTrainer, stream: Iterator[Batch]) -> Batch | None:
        """Takes some steps. Returns the batch that stopped them by being foreign, if one did."""
        latest: list[Batch] = []

        def watched() -> Iterator[Batch]:
            for batch in stream:
                latest[:] = [batch]
                yield batch

        rates, limit = self.rates[self._steps :], self._guessing_loss
        if not self._established:
            rates, limit = rates[: _STEPS_AT_ONCE - self._steps % _STEPS_AT_ONCE], math.inf
        losses = trainer.fit(watched(), rates, limit=limit)
        self._steps += len(losses)
        self._established |= bool(losses[-_STEPS_AT_ONCE // 4 :].max() < self._guessing_loss / 2)
        foreign = bool(losses[-1] > limit)
        if foreign or self._steps == len(self.rates):
            self.close()
        return latest[0] if foreign else None

    @torch.no_grad()
    def _is_known(self, x: Tensor, labels: Tensor) -> bool:
        def knows(task: int) -> bool:
            return bool(cross_entropy(self.supsup(x, task), labels) <= self._guessing_loss)

        if not self.supsup.num_tasks:
            return False
        if knows(self._recent):
            return True
        self._recent = self.supsup.infer_task(x)
        return knows(self._recent)
