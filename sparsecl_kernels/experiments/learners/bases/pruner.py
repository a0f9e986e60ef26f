"""What the learners that make one network sparse share: the training loop, and measuring the result."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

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

    def fit(
        self,
        model: nn.Module,
        task: Task,
        rates: Sequence[float],
        penalty: Callable[[], Tensor] | None = None,
        after_step: Callable[[int], bool | None] = lambda step: None,
    ) -> int:
        """Steps at each rate under a new optimiser, until `after_step(steps taken)` is true. Counts them."""
        optimizer = self.optimizer(model.train())
        peaks = [group["lr"] for group in optimizer.param_groups]
        batches = self.augmented(task.train).shuffled(self.settings.batch, len(rates)) if rates else ()
        for step, (x, labels) in enumerate(batches, 1):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * rates[step - 1]
            optimizer.zero_grad()
            loss = cross_entropy(model(x), labels, label_smoothing=_LABEL_SMOOTHING)
            (loss if penalty is None else loss + penalty()).backward()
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
        calls = {"pruned": partial(self.model, x), "dense": partial(dense, x)}
        rounds = time_contenders(calls, x.device, _TIMED_SECONDS)
        weights = [effective_weight(layer) for layer in named_layers(self.model)]
        in_all = sum(effective_weight(layer).numel() for layer in named_layers(dense))
        gains = {
            "weights_left": sum(int(each.count_nonzero()) for each in weights) / in_all,
            "speedup": float((torch.tensor(rounds["dense"]) / torch.tensor(rounds["pruned"])).median()),
            "compression": _bytes_of(dense) / _bytes_of(self.model),
        }
        return {"against_dense": gains, "widths": [len(each) for each in weights[:-1]], **self.figures}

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
