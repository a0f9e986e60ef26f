"""A temporal memory on `sequences`. Each symbol is a random set of columns."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...methods import TemporalMemory
from ...runtime.backend import use_backend
from ..data.scenarios import Scenario, Task, View
from .bases.learner import Learner, Tensors


@dataclass(frozen=True)
class Settings:
    epochs: int = 40
    active: int = 40  # columns a symbol
    columns: int = 2048
    cells: int = 32
    segments: int = 65536
    initial: float = 0.41
    punishment: float = 0.02


class OnKernels(Learner):
    Settings = Settings
    default_scenario = "sequences"
    only_scenarios = ("sequences",)

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        sizes = {name: value for name, value in asdict(settings).items() if name not in ("epochs", "active")}
        self.memory = TemporalMemory(**sizes, device=scenario.device)
        if not (fewest := self.memory.rules.activation_threshold) <= settings.active <= settings.columns:
            raise ValueError(f"active must be between {fewest} and {settings.columns}; got {settings.active}")
        ranks = torch.rand(scenario.image_shape[-1], settings.columns).argsort(1)
        self.codes = (ranks < settings.active).to(scenario.device)
        self.endings = self.codes[: scenario.num_classes].float()

    def backend(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _sequences(self, view: View) -> list[Tensor]:
        x, labels = next(view.in_order(len(view)))
        return list(self.codes[torch.cat([x[:, 0].argmax(2), labels[:, None]], 1)])

    def _present(self, sequence: Tensor) -> Tensor:
        self.memory.reset()
        return self.memory(sequence)

    def learn(self, task: Task) -> Tensors:
        self.memory.train()
        with self.backend():
            for sequence in self._sequences(task.train) * self.settings.epochs:
                self._present(sequence)
        return {}

    def state(self) -> Tensors:
        return self.memory.state_dict()

    def load_state(self, state: Tensors) -> None:
        self.memory.load_state_dict(state)

    def predict(self, x: Tensor, task: int) -> Tensor:
        """The one ending that has most of its columns predicted. With none or several, it is no label."""
        self.memory.eval()
        predicted = []
        with self.backend():
            for prefix in self.codes[x[:, 0].argmax(2)]:
                self._present(prefix)
                predicted.append(self.memory.predicted_columns())
        expected = torch.stack(predicted).float() @ self.endings.T > self.settings.active / 2
        return expected.byte().argmax(1).where(expected.sum(1) == 1, len(self.endings))

    def finished_model(self) -> nn.Module:
        self.memory.reset()
        return self.memory

    def scores(self, model: nn.Module, x: Tensor, task: int | None) -> Tensor:
        raise ValueError("a temporal memory predicts columns and not classes; call the model itself")

    def report(self) -> dict[str, Any]:
        """Anomaly scores of the last symbol: the true one, and that of the other sequence of the pair."""
        self.memory.eval()
        true = torch.stack(self._sequences(self.scenario.whole(self.scenario.dataset.test)))
        swapped = true.clone()
        swapped[:, -1] = true[torch.arange(len(true)) ^ 1, -1]
        with self.backend():
            scores = [
                torch.stack([self._present(each)[-1] for each in part]).mean() for part in (true, swapped)
            ]
        return {
            "anomaly": float(scores[0]),
            "anomaly_when_swapped": float(scores[1]),
            "segments": self.memory.num_segments,
        }

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [
            f"Anomaly score of the ending: {result['anomaly']:.2f}, and of its pair's: "
            f"{result['anomaly_when_swapped']:.2f}. {result['segments']:,} segments in use"
        ]


class Plain(OnKernels):
    def backend(self) -> AbstractContextManager[None]:
        return use_backend("reference")


ON_KERNELS, PLAIN = OnKernels, Plain
