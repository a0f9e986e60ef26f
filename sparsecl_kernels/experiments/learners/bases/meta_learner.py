"""What the learners share that pre-train on a scenario's background, then learn its classes online."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample
from torch.utils.data import TensorDataset

from ....baselines.selection import k_winners
from ....methods.batches import Batch
from ....methods.meta.base import RULES, Encoder, MetaLearner
from ....methods.meta.episodes import Episodes
from ....methods.meta.online import HEADS, AdamHead, OnlineClassifier
from ....methods.optimizer_state import load_optimizer_state, optimizer_state
from ....nn.winners import WinnersLinear
from ...data.scenarios import OMNIGLOT_SIDES, Scenario, Task
from .learner import Learner, Tensors, one_of

_STEPS_A_STAGE = 200
_BATCH = 120
_JITTER = 0.15  # the most that an entry of the affine map strays from the identity's
_ACTIVE_ABOVE = 0.01
_SEARCHED = [2 ** (power / 2) for power in range(-1, 5)]  # times `adam_lr`


@dataclass(frozen=True)
class MetaRecipe:
    route: str = one_of(*RULES, "iid", "none")
    channels: tuple[int, ...] = (32, 64, 256)
    pool_first: bool = True  # before normalising, which halves the time of a pass
    winners: bool = True
    percent_on: float = 0.1
    steps: int = 9000
    epochs: int = 10  # of the iid route
    lr: float = 3e-3
    anneal: bool = True
    augment: bool = True
    reset: bool = True
    inner_lr: float = 0.03
    classes: int = 8
    shots: int = 3
    queries: int = 2
    same: bool = False  # the outer batch has the trajectory's own images in place of queries
    remember: int = 32
    apart: bool = False
    head: str = one_of(*HEADS)
    adam_lr: float = 4e-4
    search: bool = False  # for the best rate near `adam_lr`, in a last stage of pre-training
    sgd_lr: float = 1e-4


class PretrainedLearner(Learner):
    """A subclass has `Settings` that extend `MetaRecipe`, the `kind` of its method, and `build`."""

    default_scenario = "omniglot"
    only_scenarios = tuple(OMNIGLOT_SIDES)
    kind: ClassVar[type]
    on_kernels: ClassVar[bool] = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        if settings.percent_on > 1:
            raise ValueError(f"percent_on must be at most 1; got {settings.percent_on}")
        # Without a background, as when a finished run is loaded, the pre-training head is never used.
        earlier = scenario.earlier or scenario.dataset.train
        self.background = TensorDataset(*next(scenario.whole(earlier).in_order(len(earlier))))
        self.outputs = int(self.background.tensors[1].max()) + 1
        self.method = self.build().to(scenario.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = torch.optim.Adam(self.method.parameters(), settings.lr, fused=True)
        if settings.route in RULES and scenario.earlier:
            self._episodes(self.background)  # refuses bad settings before the run's folder is made
        self.training_stages = {"none": 0, "iid": settings.epochs}.get(
            settings.route, -(-settings.steps // _STEPS_A_STAGE)
        )
        self.stages = self.training_stages + settings.search
        self.classifiers = {kind: self._classifier(kind) for kind in HEADS}
        self.adam_head = cast(AdamHead, self.classifiers["adam"].head)
        self.classifier, self.learned, self.kept = self.classifiers[settings.head], 0, 0

    @abstractmethod
    def build(self) -> MetaLearner:
        """Makes the networks, and calls `around`."""

    def convolutions(self, channels: Sequence[int], strides: Sequence[int] = ()) -> tuple[nn.Sequential, int]:
        """Unpadded 3x3 convolutions, and how many features they give.

        With `strides` they are OML's, with a ReLU each. Without, they are ANML's, which normalise each
        image's channels, and pool after all but the last.
        """
        if strides and len(strides) != len(channels):
            raise ValueError(f"strides must be as many as channels, {len(channels)}; got {len(strides)}")
        model, (inputs, side, _) = nn.Sequential(), self.scenario.image_shape
        for place, outputs in enumerate(channels):
            stride, pooled = strides[place] if strides else 1, not strides and place < len(channels) - 1
            side = ((side - 3) // stride + 1) // (1 + pooled)
            if side < (1 if strides else 2):
                raise ValueError(f"the images are too small for {len(channels)} convolutions")
            model.append(layer := nn.Conv2d(inputs, outputs, 3, stride, bias=bool(strides)))
            nn.init.kaiming_normal_(layer.weight)
            between = [nn.GroupNorm(outputs, outputs)] * (not strides) + [nn.MaxPool2d(2)] * pooled
            model.extend(between[::-1] if self.settings.pool_first else between).append(nn.ReLU())
            inputs = outputs
        return model.append(nn.Flatten()), inputs * side * side

    def around(self, features: int, *networks: nn.Module) -> MetaLearner:
        """The method on those networks, with a head for so many features."""
        chosen = self.settings
        k = max(round(chosen.percent_on * features), 1) if chosen.winners else None
        rule = chosen.route if chosen.route in RULES else RULES[0]
        options = {"inner_lr": chosen.inner_lr, "rule": rule, "reset": chosen.reset}
        if k and self.on_kernels:
            return self.kind(*networks, WinnersLinear(features, self.outputs), k=k, **options)
        method: MetaLearner = self.kind(*networks, nn.Linear(features, self.outputs), **options)
        if k:
            method.encoder = PlainEncoder(method.encoder.representation, method.encoder.modulator, k)
        return method

    def pretrain(self, stage: int) -> Tensors:
        state = {}
        if stage < self.training_stages:
            self._train(stage)
        else:
            self.adam_head.lr = self._best_adam_rate()
            state["adam_lr"] = torch.tensor(self.adam_head.lr, dtype=torch.float64)
        return state | self.method.state_dict() | optimizer_state(self.optimizer, "adam.")

    def _train(self, stage: int) -> None:
        chosen, (images, labels) = self.settings, self.background.tensors
        fall = (1 + math.cos(math.pi * stage / self.training_stages)) / 2 if chosen.anneal else 1
        self.optimizer.param_groups[0]["lr"] = chosen.lr * fall
        data = TensorDataset(jittered(images) if chosen.augment else images, labels)
        if chosen.route == "iid":
            self.method.pretrain(data, self.optimizer, 1)
        else:
            steps = min(_STEPS_A_STAGE, chosen.steps - stage * _STEPS_A_STAGE)
            self.method.meta_train(self._episodes(data), self.optimizer, steps)

    def _best_adam_rate(self) -> float:
        """On background characters after a quarter turn, which are new classes to the network."""
        count = min(self.scenario.num_classes, self.outputs)
        images, labels = (each.unflatten(0, (self.outputs, -1))[:count] for each in self.background.tensors)
        shown = len(self.scenario.task(0).train)
        seen, unseen = (
            _batches(images[:, drawings].flatten(0, 1).rot90(1, (2, 3)), labels[:, drawings].flatten())
            for drawings in (slice(shown), slice(shown, None))
        )
        untrained = self.method.online(count, "adam")

        def accuracy(rate: float) -> float:
            classifier: Any = copy.deepcopy(untrained)
            classifier.head.lr = rate
            classifier.learn(seen)
            return classifier.accuracy(unseen)

        return max((self.settings.adam_lr * factor for factor in _SEARCHED), key=accuracy)

    def load_pretrained(self, state: Tensors) -> None:
        load_optimizer_state(self.optimizer, state, "adam.")
        self.method.load_state_dict({name: state[name] for name in self.method.state_dict()})
        self.adam_head.lr = float(state.get("adam_lr", self.settings.adam_lr))

    def learn(self, task: Task) -> Tensors:
        self.classifier.learn(list(task.train.in_order(_BATCH)))
        self.learned += 1
        return {}

    def keep(self, added: Tensors) -> None:
        """A resumed run learns the classes again, which is quicker than to save the head after each."""
        self.kept += 1
        if self.learned < self.kept:
            self.learn(self.scenario.task(self.learned))

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.classifier(x).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.classifier

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        """The other heads learn the same stream here, outside the run's times."""
        dataset = self.scenario.dataset
        seen, unseen = (
            list(self.scenario.whole(each).in_order(_BATCH)) for each in (dataset.train, dataset.test)
        )
        encoder, accuracies = self.method.encoder.eval(), {}
        streams = [[(encoder(x), y) for x, y in batches] for batches in (seen, unseen)]
        for kind, classifier in self.classifiers.items():
            head = classifier.head if classifier is self.classifier else copy.deepcopy(classifier.head)
            for features, labels in streams[0] if classifier is not self.classifier else ():
                head.observe(features, labels)
            hits = [torch.cat([head(features).argmax(1) == y for features, y in each]) for each in streams]
            accuracies[kind] = {"seen": _share(hits[0]), "unseen": _share(hits[1])}
        activity = self.method.activity(unseen, _ACTIVE_ABOVE)._asdict()
        return {"accuracy_by_head": accuracies, "adam_lr": self.adam_head.lr, **activity}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        heads = ", ".join(
            f"{kind} {each['unseen']:.1%} ({each['seen']:.1%})"
            for kind, each in result["accuracy_by_head"].items()
        )
        return [
            f"By head, on unseen (and seen) drawings: {heads}",
            f"{result['active']:.1%} of the features are active for an image; {result['dead']:.1%} never",
        ]

    def _classifier(self, kind: str) -> OnlineClassifier:
        lr = self.settings.adam_lr if kind == "adam" else self.settings.sgd_lr
        return self.method.online(self.scenario.num_classes, kind, lr)

    def _episodes(self, data: TensorDataset) -> Episodes:
        chosen = self.settings
        sizes = {name: getattr(chosen, name) for name in ("classes", "shots", "remember", "apart")}
        return Episodes(data, queries=0 if chosen.same else chosen.queries, **sizes)


def _batches(images: Tensor, labels: Tensor) -> list[Batch]:
    return list(zip(images.split(_BATCH), labels.split(_BATCH), strict=True))


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


def jittered(images: Tensor) -> Tensor:
    """Each under a small random affine map."""
    parts = []
    for part in images.split(1024):
        maps = part.new_empty(len(part), 2, 3).uniform_(-_JITTER, _JITTER) + torch.eye(
            2, 3, device=part.device
        )
        grid = affine_grid(maps, list(part.shape), align_corners=False)
        parts.append(grid_sample(part, grid, padding_mode="border", align_corners=False))
    return torch.cat(parts)


class PlainEncoder(Encoder):
    def selected(self, features: Any, gates: Tensor | None) -> Tensor:
        features = features if gates is None else features * gates
        return features if self.k is None else k_winners(features, self.k)
