"""The model of a finished run, ready for new examples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ...runtime.checks import check_integer
from ..data.dataset import Examples
from ..data.preprocessing import Preprocessing, Raw
from ..data.scenarios import Scenario
from ..learners import learner_class
from ..learners.bases.learner import Learner, parse_settings
from ..networks import is_built_in
from .folder import RunFolder

_BATCH = 128


class TrainedModel:
    """What `load_run` returns: the `model` itself, the `classes` by name, and calls that join the two."""

    def __init__(self, learner: Learner, model: nn.Module, preprocessing: Preprocessing) -> None:
        self.model, self.classes, self.needs_task = model, preprocessing.classes, learner.task_given
        self._learner, self._preprocessing = learner, preprocessing

    @classmethod
    def load(cls, path: Path, model: Callable[..., nn.Module] | None, device: torch.device) -> "TrainedModel":
        folder = RunFolder(path)
        (kind, preprocessing), recorded = folder.inputs(), folder.settings()
        if recorded["plain"]:
            raise ValueError(f"{path} holds a --plain baseline, which is run only to be measured")
        method, name = learner_class(recorded["method"]), recorded.get("model", "")
        settings = parse_settings(method.Settings, {}, recorded)
        if (model is not None) != (bool(name) and not is_built_in(name)):
            wanted = f"the function {name}" if model is None else "None, since its network is built in"
            raise ValueError(f"for the run in {path}, model must be {wanted}")
        scenario = Scenario(kind, preprocessing.blank_dataset(), recorded["tasks"], recorded["seed"], device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            learner = method(scenario, settings if model is None else replace(settings, model=model))
            return cls(learner, learner.restored(folder.model).eval(), preprocessing)

    def inputs(self, examples: Raw, task: int | None = None) -> Tensor:
        """The model's normalised inputs `(count, channels, height, width)`.

        `examples` are an array in the layout and scale of the run's data or, if those were a folder of
        images, a list of files. With `task`, they are permuted or rotated as that task's were.
        """
        images, scenario = self._preprocessing.images(examples), self._learner.scenario
        view = scenario.whole(Examples(images.clone(), torch.zeros(len(images), dtype=torch.int64)))
        if task is not None:
            task = check_integer("task", task, 0, scenario.tasks - 1)
            view = replace(view, pixels=scenario.task(task).test.pixels)
        return next(view.in_order(len(view)))[0]

    @torch.no_grad()
    def classify(self, examples: Raw, task: int | None = None) -> list[str]:
        """The name of each example's class. The arguments are those of `inputs`."""
        scenario = self._learner.scenario
        if task is None and scenario.tasks > 1 and (self.needs_task or scenario.kind == "split"):
            raise ValueError(f"task must be given, from 0 to {scenario.tasks - 1}, for this run's model")
        batches = self.inputs(examples, task).split(_BATCH)
        classes = scenario.task(task or 0).classes
        scores = torch.cat([self._learner.scores(self.model, x, task) for x in batches])
        return [self.classes[classes[label]] for label in scores[:, : len(classes)].argmax(1).tolist()]
