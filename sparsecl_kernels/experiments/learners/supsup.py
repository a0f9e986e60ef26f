"""SupSup: a mask a task over one random network."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...baselines import supermask as plain_layers
from ...baselines import supsup as plain
from ...io.checkpoint import load
from ...methods import ScoreTrainer, SupSup, TaskStream, edge_popup_, warm_then_fall
from ...methods.supermasks.score_training import STEPS, usual_rate
from ...methods.supermasks.task_inference import MODES, Search
from ...nn.supermask import SupermaskConv2d, SupermaskLayer, SupermaskLinear
from ..data.scenarios import Scenario, Task, View
from .bases.learner import WRONG_TASK, Learner, Tensors, one_of, perceptron, stream_length
from .bases.sequential import Passes

_NOT_IN_PLAIN = "channels", "transfer", "density", "erdos_renyi", "optimizer", "bfloat16"


@dataclass(frozen=True)
class Settings:
    protocol: str = one_of("GNu", "GG", "GNs", "NNs")
    hidden: tuple[int, ...] = (300, 100)
    channels: tuple[int, ...] = ()  # of convolutions before the hidden layers
    outputs: int = 500
    steps: int = STEPS
    batch: int = 128
    lr: float = 0.0  # by default, one that suits the mode
    schedule: str = one_of("falling", "constant")
    transfer: bool = False
    mode: str = one_of(*MODES)
    objective: str = one_of("usual", "G", "H")
    gamma: float = 0.25
    images: int = 0  # of each test batch, to infer its task from; by default 1 on permuted tasks, else all
    model: str = ""
    density: float = 0.0  # of each mask; by default it keeps the scores that are not negative
    crop: int = 0
    flip: bool = False
    erdos_renyi: float = 0.0  # in place of `density`, so many times the sum of a layer's sides are kept
    optimizer: str = one_of("rmsprop", "adam")  # under Adam, a falling rate follows a cosine
    weight_decay: float = 0.0  # Adam's
    channels_last: bool = False
    bfloat16: bool = False


class _Protocol(Learner):
    """What the method and its baseline share."""

    Settings = Settings
    default_scenario = "permuted-mnist"

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        self.objective = None if settings.objective == "usual" else settings.objective
        least = scenario.num_classes + (self.objective == "G" and settings.protocol != "GG")
        if settings.outputs < least:
            raise ValueError(f"outputs must be at least {least} for these classes; got {settings.outputs}")
        self.peak, steps = settings.lr or usual_rate(settings.mode), settings.steps
        self.rates = (
            warm_then_fall(steps, self.peak) if settings.schedule == "falling" else [self.peak] * steps
        )
        if settings.weight_decay and settings.optimizer != "adam":
            raise ValueError("weight_decay needs optimizer=adam")
        self.images = settings.images or (1 if scenario.kind == "permuted" else None)

    @property
    def task_given(self) -> bool:
        return self.settings.protocol == "GG"

    def predict(self, x: Tensor, task: int) -> Tensor:
        chosen = task if self.task_given else self._infer(x[: self.images])
        if chosen != task and self.settings.protocol == "GNu":
            return torch.full((len(x),), WRONG_TASK, device=x.device)
        return self._outputs(x, chosen).argmax(1)

    def _infer(self, x: Tensor) -> int:
        raise NotImplementedError

    def _outputs(self, x: Tensor, task: int) -> Tensor:
        raise NotImplementedError


class OnKernels(_Protocol):
    takes_model = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        search = {"mode": settings.mode, "objective": self.objective, "gamma": settings.gamma}
        density = settings.density or None
        if settings.model:
            network = edge_popup_(self.chosen_network(settings.outputs), density)
        else:
            network = _network(scenario, settings, density)
        for layer in network.modules() if settings.erdos_renyi else ():
            if isinstance(layer, SupermaskLayer):
                sides, size = sum(layer.weight_shape[:2]), math.prod(layer.weight_shape)
                layer.density = min(settings.erdos_renyi * sides / size, 0.5)
        self.supsup = SupSup(network, scenario.num_classes, **search).to(scenario.device)
        self.stream = TaskStream(self.supsup, self.rates) if settings.protocol == "NNs" else None
        if self.stream and settings.transfer:
            raise ValueError("transfer needs the task to be known in training, which it is not in NNs")
        if self.stream and settings.optimizer != "rmsprop":
            raise ValueError("NNs trains with optimizer=rmsprop")
        self.independent = not (self.stream or settings.transfer)
        self._tested, self._kept = self.supsup, 0

    def learn(self, task: Task) -> Tensors:
        """The state of each mask that the task gave, stacked."""
        supsup, train = self.supsup, self.augmented(task.train)
        if self.stream is None:
            supsup.begin_task(transfer=self.settings.transfer)
            with self.autocast():
                self._fit(train)
            states = [supsup.task_state()]
            supsup.abandon_task()
        else:
            with self.autocast():
                self.stream.feed(train.shuffled(self.settings.batch, stream_length(self.settings.steps)))
            if task.number == self.scenario.tasks - 1:
                self.stream.close()
            states = [supsup.task_state(number) for number in range(self._kept, supsup.num_tasks)]
        return {
            name: torch.stack([state[name] for state in states]) for state in states[:1] for name in state
        }

    def _fit(self, train: View) -> None:
        chosen, supsup = self.settings, self.supsup
        if chosen.optimizer == "rmsprop":
            ScoreTrainer(supsup).fit(train.shuffled(chosen.batch, chosen.steps), self.rates)
        else:
            optimizer = torch.optim.Adam(
                supsup.task_parameters(), self.peak, weight_decay=chosen.weight_decay, fused=True
            )
            batches = supsup.batches(Passes(train, chosen.batch))
            supsup.fit(batches, optimizer, chosen.steps, chosen.schedule == "falling")

    def keep(self, added: Tensors) -> None:
        for state in zip(*added.values(), strict=True):
            if self._kept == self.supsup.num_tasks:  # a stream has added its own, unless the run is resuming
                self.supsup.add_task(dict(zip(added, state, strict=True)))
            self._kept += 1
        self._tested = self.supsup

    def state(self) -> Tensors:
        if self.stream is None:
            return {}
        return self.stream.state_dict() | (self.supsup.model.state_dict() if self.supsup.task_is_open else {})

    def load_state(self, state: Tensors) -> None:
        if self.stream is not None:
            if model := {name: state[name] for name in self.supsup.model.state_dict() if name in state}:
                self.supsup.begin_task()
                self.supsup.model.load_state_dict(model)
            self.stream.load_state_dict(state)

    def _infer(self, x: Tensor) -> int:
        if self._tested.task_is_open:  # the stream goes on, so its mask is tested in a copy
            self._tested = copy.deepcopy(self.supsup)
            self._tested.end_task()
        return self._tested.infer_task(x)

    def _outputs(self, x: Tensor, task: int) -> Tensor:
        return self._tested(x, task)

    def finished_model(self) -> nn.Module:
        self.supsup.abandon_task()  # wipes the scores, which are those of whichever task came last here
        return self.supsup

    def restored(self, path: Path) -> nn.Module:
        return load(self.supsup, path)

    def scores(self, model: nn.Module, x: Tensor, task: int | None) -> Tensor:
        """In a stream, the masks' numbers need not be the tasks'."""
        return model(x, None if self.stream else task)

    def report(self) -> dict[str, Any]:
        return {"masks": self.supsup.num_tasks}


def _network(scenario: Scenario, settings: Any, density: float | None) -> nn.Module:
    channels, height, width = scenario.image_shape
    blocks: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, *settings.channels)):
        convolution = SupermaskConv2d(inputs, outputs, 3, padding=1, density=density)
        blocks += [
            convolution,
            nn.BatchNorm2d(outputs, affine=False),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
        ]
        channels, height, width = outputs, -(-height // 2), -(-width // 2)
    widths = channels * height * width, *settings.hidden, settings.outputs
    return nn.Sequential(*blocks, *perceptron(widths, partial(SupermaskLinear, density=density)))


@dataclass(frozen=True)
class _DenseBank:
    """Each layer's weights under every task's mask, as floats: `(tasks, outputs, inputs)`."""

    weights: list[Tensor]

    def __len__(self) -> int:
        return len(self.weights[0])

    def subset(self, numbers: list[int]) -> "_DenseBank":
        return _DenseBank([each[numbers] for each in self.weights])


class _PlainSearch(Search):
    """The same searches, on dense products."""

    def doubts(self, bank: Any, x: Any) -> Tensor:
        return self._doubt(plain.under_every_mask(x, bank.weights))

    def slopes(self, bank: Any, x: Any) -> Tensor:
        shares = x.new_full((len(bank),), 1 / len(bank), requires_grad=True)
        with torch.enable_grad():
            outputs = plain.perceptron(x, [torch.tensordot(shares, each, 1) for each in bank.weights])
            return torch.autograd.grad(self._objective(outputs), shares)[0]


class Plain(_Protocol):
    independent = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        lacking = [name for name in _NOT_IN_PLAIN if getattr(settings, name) != getattr(Settings, name)]
        if lacking or settings.protocol == "NNs":
            raise ValueError(f"plain SupSup has no setting {lacking[0] if lacking else 'protocol=NNs'}")
        self.search = _PlainSearch(None, scenario.num_classes, self.objective)  # type: ignore[arg-type]
        widths = scenario.features, *settings.hidden, settings.outputs
        self.layers = nn.ModuleList(plain_layers.SupermaskLinear.signed(*each) for each in pairwise(widths))
        for layer in self._layers():
            layer.register_buffer("masked", torch.empty(scenario.tasks, *layer.weight.shape))
        self.layers.to(scenario.device)
        self.weights, self.count = [layer.weight for layer in self._layers()], 0

    def _layers(self) -> list[Any]:
        return list(self.layers)

    def learn(self, task: Task) -> Tensors:
        for layer in self._layers():
            layer.reset_scores()
        trainer = plain.Trainer(self.weights, [layer.scores for layer in self._layers()])
        batches = self.augmented(task.train).shuffled(self.settings.batch, self.settings.steps)
        trainer.fit(batches, self.rates)
        return {str(depth): scores.flatten() >= 0 for depth, scores in enumerate(trainer.scores)}

    def keep(self, added: Tensors) -> None:
        for depth, layer in enumerate(self._layers()):
            layer.masked[self.count] = layer.weight * added[str(depth)].to(layer.weight).view_as(layer.weight)
        self.count += 1

    def _infer(self, x: Tensor) -> int:
        bank: Any = _DenseBank([layer.masked[: self.count] for layer in self._layers()])
        return self.search.best(bank, cast(Any, x), self.settings.mode, self.settings.gamma)

    def _outputs(self, x: Tensor, task: int) -> Tensor:
        return plain.perceptron(x, [each.masked[task] for each in self._layers()])

    def finished_model(self) -> nn.Module:
        return self.layers


ON_KERNELS, PLAIN = OnKernels, Plain
