"""What the learners that make one network sparse share: the training loop, and measuring the result."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ....baselines.models import PackedLinear
from ....compress import densify_
from ....io.checkpoint import load
from ....io.file_format import read
from ....methods import warm_then_fall
from ....methods.pruning.ranking import checked_density
from ....runtime.timer import time_contenders
from ....runtime.units import format_number
from ....surgery.layers import SURELY_FASTER, converted, effective_weight, is_sparse_enough
from ....surgery.swap import replace
from ....surgery.tree import choose, named_layers
from ...data.augmentation import Augmentation
from ...data.scenarios import Scenario, Task
from ...networks import resize_
from .learner import Learner, Tensors, perceptron

_LABEL_SMOOTHING = 0.1
_TIMED_BATCH = 256
_TIMED_SECONDS = 0.2
_FIGURE = "figure:"


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...] = (300, 100)
    steps: int = 3000
    batch: int = 256
    lr: float = 0.2
    weight_decay: float = 1e-4
    augment: bool = True
    dense: bool = False
    model: str = ""
    crop: int = 0  # by default, `augment` shifts by one pixel
    flip: bool = False
    channels_last: bool = False
    bfloat16: bool = False  # in training, under autocast


class Pruner(Learner):
    """Trains one network on one task. With the setting `dense`, by the same recipe and without the method.

    What it learns is kept as dense weights with zeros, from which the finished model is built.
    """

    default_scenario = "mnist"
    single_task = True
    on_kernels = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        checked_density(getattr(settings, "density", 1))
        self.widths: tuple[int, ...] = (*getattr(settings, "channels", ()), *settings.hidden)
        self.rates = warm_then_fall(settings.steps, 1.0)  # as shares of the peak
        self.figures: dict[str, float] = {}
        self.model = self._built(dense=True)

    @property
    def example(self) -> Tensor:
        """A batch of inputs, by which the methods follow a model's channels."""
        return torch.zeros(2, *self.scenario.image_shape, device=self.scenario.device)

    def _chosen_augmentation(self) -> Augmentation:
        chosen = super()._chosen_augmentation()
        if any(chosen) and not self.settings.augment:
            raise ValueError("crop and flip need augment=true")
        return chosen._replace(
            crop=chosen.crop or int(self.settings.augment and self.scenario.has_neighbours)
        )

    @abstractmethod
    def prune(self, model: Any, task: Task) -> nn.Module:
        """Trains a fresh `network`, or the `adapted` one of `--model`, by the method. Returns the result."""

    def dense_network(self, widths: Sequence[int]) -> nn.Sequential:
        """What the result is measured against, when its layers, all but the last, have these widths."""
        return perceptron((self.scenario.features, *widths, self.scenario.num_classes))

    def network(self, widths: Sequence[int]) -> nn.Sequential:
        """What the method starts from, and what can hold its result."""
        return self.dense_network(widths)

    def adapted(self, model: nn.Module) -> nn.Module:
        """As `network`, from the dense network of `--model`."""
        return model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        chosen = self.settings
        return torch.optim.SGD(
            model.parameters(), chosen.lr, 0.9, weight_decay=chosen.weight_decay, nesterov=True, fused=True
        )

    def optimizers(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        return [self.optimizer(model)]

    def fit(
        self,
        model: nn.Module,
        task: Task,
        rates: Sequence[float],
        penalty: Callable[[], Tensor] | None = None,
        after_step: Callable[[int], bool | None] = lambda step: None,
    ) -> int:
        """Steps at each rate under a new optimiser, until `after_step(steps taken)` is true. Counts them."""
        chosen = self.settings
        layout = torch.channels_last if chosen.channels_last else torch.preserve_format
        optimizers = self.optimizers(model.train())
        peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
        batches = self.augmented(task.train).shuffled(chosen.batch, len(rates)) if rates else ()
        for step, (x, labels) in enumerate(batches, 1):
            for group, peak in peaks:
                group["lr"] = peak * rates[step - 1]
            for optimizer in optimizers:
                optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16, chosen.bfloat16):
                scores = model(x.to(memory_format=layout))
                loss = cross_entropy(scores, labels, label_smoothing=_LABEL_SMOOTHING)
            (loss if penalty is None else loss + penalty()).backward()
            for optimizer in optimizers:
                optimizer.step()
            if after_step(step):
                return step
        return len(rates)

    def _built(self, dense: bool) -> nn.Module:
        if self.settings.model:
            model = self.chosen_network() if dense else self.adapted(self.chosen_network())
        else:
            model = (self.dense_network if dense else self.network)(self.widths)
        return model.to(self.scenario.device)

    def learn(self, task: Task) -> Tensors:
        model = self._built(self.settings.dense)
        if self.settings.dense:
            self.fit(model, task, self.rates)
        else:
            model = self.prune(model, task)
        figures = {_FIGURE + name: torch.tensor(value) for name, value in self.figures.items()}
        return {name: each.contiguous() for name, each in densified(model).state_dict().items()} | figures

    def keep(self, added: Tensors) -> None:
        state = {name: each for name, each in added.items() if not name.startswith(_FIGURE)}
        self.figures = {name.removeprefix(_FIGURE): added[name].item() for name in added.keys() - state}
        shapes = {name: each.shape for name, each in state.items()}
        self.model = resize_(densified(self._built(self.settings.dense)), shapes).eval()
        self.model.load_state_dict(state)
        if self.on_kernels:
            sparse = choose(self.model, lambda layer, _: is_sparse_enough(layer, SURELY_FASTER)).layers
            replace(self.model, {layer: converted(layer, "sparse") for layer in sparse})

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.model(x).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.model

    def restored(self, path: Path) -> nn.Module:
        saved = read(path)
        shapes = {name: each.shape for name, each in saved.tensors.items()}
        shapes |= {f"{name}.weight": layer["shape"] for name, layer in saved.layers.items()}
        return load(resize_(densified(self._built(self.settings.dense)), shapes), path)

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        dense = self._built(dense=True).eval()
        x, _ = next(self.scenario.task(0).test.in_order(_TIMED_BATCH))
        sides = {"pruned": self._ways_to_run(self.model, x), "dense": self._ways_to_run(dense, x)}
        calls = {f"{side} {way}": call for side, ways in sides.items() for way, call in ways.items()}
        timed = time_contenders(calls, x.device, _TIMED_SECONDS)
        rounds = {
            side: min((timed[f"{side} {way}"] for way in ways), key=median) for side, ways in sides.items()
        }
        weights = [effective_weight(layer) for layer in named_layers(self.model)]
        in_all = sum(effective_weight(layer).numel() for layer in named_layers(dense))
        gains = {
            "weights_left": sum(int(each.count_nonzero()) for each in weights) / in_all,
            "speedup": float((torch.tensor(rounds["dense"]) / torch.tensor(rounds["pruned"])).median()),
            "compression": _bytes_of(dense) / _bytes_of(self.model),
        }
        return {"against_dense": gains, "widths": [len(each) for each in weights[:-1]], **self.figures}

    def _ways_to_run(self, model: nn.Module, x: Tensor) -> dict[str, Callable[[], Tensor]]:
        """The pruned network and the dense one are each timed in the quickest of these."""
        ways: dict[str, Callable[[], Tensor]] = {"eager": partial(model, x)}
        if self.settings.channels_last:
            ways["channels last"] = partial(model, x.contiguous(memory_format=torch.channels_last))
        elif PackedLinear.suits(x) and not self.settings.model:
            packed = deepcopy(model)
            linear = [each for each in packed.modules() if type(each) is nn.Linear]
            replace(packed, {each: PackedLinear(each, len(x)) for each in linear})
            ways["oneDNN"] = partial(packed, x)
        return ways

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        gains = result["against_dense"]
        return [
            f"Against the dense network: {gains['weights_left']:.1%} of the weights, "
            f"{format_number(gains['speedup'])}x as fast, {format_number(gains['compression'])}x as small"
        ]


def densified(model: Any) -> Any:
    """In place, with dense layers for ours and for the baselines'."""
    densify_(model)
    replace(model, {each: each.to_dense() for each in model.modules() if hasattr(each, "to_dense")})
    return model


def _bytes_of(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.state_dict().values())
