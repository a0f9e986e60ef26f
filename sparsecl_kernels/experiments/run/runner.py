"""Runs one method through a scenario, a task at a time."""

import dataclasses
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...io.checkpoint import save
from ...runtime.memory import process_peak_bytes
from ..data.own_data import may_be_own
from ..data.preprocessing import Preprocessing
from ..data.scenarios import Scenario, derived_seed, over_own_data
from ..learners import learner_class
from ..learners.bases.learner import WRONG_TASK, Learner, Tensors, parse_settings
from ..public_data import NotFound
from .folder import RunFolder
from .metrics import History, tested_after
from .ranks import Ranks

TEST_BATCH = 128
_TEST_IMAGES = 100_000  # over all tasks, by default
_FEWEST_TEST_IMAGES = 512
_BUILDING, _LEARNING, _TESTING, _PRETRAINING = range(4)  # what a seed is for


@dataclass(frozen=True)
class Request:
    """The options of `sparsecl run`. `plain` asks for the method's baseline in plain PyTorch."""

    method: str
    scenario: str | None = None
    tasks: int | None = None
    data: Path | None = None
    seed: int = 0
    device: str = "cpu"
    settings: Mapping[str, str] = field(default_factory=dict)
    validate: bool = False
    test_images: int | None = None
    plain: bool = False


class Run:
    """Made ready, and where `resume` is set brought up to date, in `out`. `finish` does the work."""

    def __init__(self, request: Request, out: Path, resume: bool = False, ranks: Ranks = Ranks()) -> None:  # noqa: B008
        kind = learner_class(request.method, request.plain)
        self.request, self.ranks, self.folder = request, ranks, RunFolder(out)
        if ranks.leads:
            self.folder.check_free(resume)
        # A default may have changed since the run began.
        recorded = ranks.from_leader(self.folder.settings() if ranks.leads else {})
        _check_model(request, kind)
        settings = parse_settings(
            kind.Settings, request.settings, recorded if recorded.get("method") == request.method else {}
        )
        name = request.scenario or kind.default_scenario
        if kind.only_scenarios and name not in kind.only_scenarios:
            allowed = " or ".join(kind.only_scenarios)
            raise ValueError(f"--scenario must be {allowed} for {request.method}; got {name!r}")
        self.device = ranks.device(torch.device(request.device))
        if kind.single_task and request.tasks not in (None, 1):
            raise ValueError(f"--tasks must be 1 for {request.method}, which learns one; got {request.tasks}")
        usual_tasks = kind.default_tasks if name == kind.default_scenario else None
        tasks = 1 if kind.single_task else usual_tasks if request.tasks is None else request.tasks
        options = request.data, tasks, request.seed, self.device, request.validate
        try:
            self.scenario = Scenario.named(name, *options)
        except NotFound:
            if request.scenario or kind.only_scenarios or not may_be_own(request.data):
                raise
            self.scenario = Scenario.named(name := over_own_data(name), *options)
        self._seed(_BUILDING, 0)
        self.learner = kind(self.scenario, settings)
        if ranks.count > 1 and not self.learner.independent:
            raise ValueError(
                f"with these settings {request.method} learns tasks in order, so on one process only"
            )

        usual = max(_TEST_IMAGES // self.scenario.tasks, _FEWEST_TEST_IMAGES)
        self.test_images = min(request.test_images or usual, len(self.scenario.dataset.test))
        self.description = {
            "method": request.method,
            "scenario": name,
            "tasks": self.scenario.tasks,
            "seed": request.seed,
            "device": self.device.type,
            "tested_on": "validation" if request.validate else "test",
            "test_images": self.test_images,
            "plain": request.plain,
            "data_checksum": _checksum(self.scenario),
        }
        self.settings = dataclasses.asdict(settings)
        self.history = History()
        self.stage_seconds: list[float] = []
        if ranks.leads:
            self.folder.open(self.description | self.settings, dataclasses.asdict(kind.Settings()), resume)
        self._catch_up()

    @property
    def learned(self) -> int:
        return len(self.history.rows)

    def pretraining(self) -> Iterator[None]:
        """Takes the stages that are left, and yields as each is saved."""
        for stage in range(len(self.stage_seconds), self.learner.stages):
            clock = time.perf_counter()
            self._seed(_PRETRAINING, stage)
            state = {name: tensor.cpu() for name, tensor in self.learner.pretrain(stage).items()}
            self.stage_seconds.append(time.perf_counter() - clock)
            seconds = torch.tensor(self.stage_seconds, dtype=torch.float64)
            self.folder.commit_pretraining(state | {"stage_seconds": seconds})
            yield

    def finish(self, after_task: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Learns the tasks that are left, writes the model and result.json, and returns the result."""
        list(self.pretraining())
        while self.learned < self.scenario.tasks:
            clock = time.perf_counter()
            numbers = range(self.learned, self.scenario.tasks)[: self.ranks.count]
            lessons = self.ranks.gather(
                self._learn(numbers[self.ranks.own]) if self.ranks.own < len(numbers) else {}
            )
            train_seconds = (time.perf_counter() - clock) / len(numbers)
            clock += train_seconds * len(numbers)
            for number, added in zip(numbers, lessons, strict=False):
                self.learner.keep(added)
                scores = self._test(tested_after(number, self.scenario.tasks))
                seconds = train_seconds + time.perf_counter() - clock
                clock = time.perf_counter()
                self._commit(number, added, scores, [seconds, train_seconds, _peak_bytes(self.device)])
                after_task()
        return self.ranks.from_leader(self._write_result() if self.ranks.leads else {})

    def _seed(self, purpose: int, number: int) -> None:
        torch.manual_seed(derived_seed(self.request.seed, purpose, number))

    def _learn(self, number: int) -> Tensors:
        self._seed(_LEARNING, number)
        added = self.learner.learn(self.scenario.task(number))
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return {name: tensor.cpu() for name, tensor in added.items()}

    @torch.no_grad()
    def _test(self, numbers: range) -> Tensor:
        """`(2, tasks)`: accuracies, and the shares that were given the wrong task."""
        scores = torch.zeros(2, len(numbers), dtype=torch.float64)
        for column in range(self.ranks.own, len(numbers), self.ranks.count):
            if (number := numbers[column]) < self.learned and not self.learner.keeps_tasks:
                scores[0, column] = self.history.rows[number][-1]
                continue
            seed = derived_seed(self.request.seed, _TESTING, number)
            sample = self.scenario.task(number).test.sample(self.test_images, seed)
            batches = sample.in_order(TEST_BATCH)
            pairs = [torch.stack([self.learner.predict(x, number), labels]) for x, labels in batches]
            predicted, labels = torch.cat(pairs, dim=1).cpu()
            scores[:, column] = torch.stack([predicted == labels, predicted == WRONG_TASK]).double().mean(1)
        return torch.stack(self.ranks.gather(scores)).sum(0)

    def _commit(self, number: int, added: Tensors, scores: Tensor, spent: list[float]) -> None:
        costs = torch.tensor(spent, dtype=torch.float64)
        self.history.add(scores, costs)
        if self.ranks.leads:
            record = {f"added.{name}": tensor for name, tensor in added.items()}
            self.folder.commit(number, record | {"scores": scores, "costs": costs}, self.learner.state())

    def _catch_up(self) -> None:
        if self.learner.stages and (state := self.folder.pretraining()):
            self.stage_seconds = state.pop("stage_seconds").tolist()
            self.learner.load_pretrained(state)
        records = self.folder.records() if self.ranks.leads else iter(())
        while record := self.ranks.from_leader(next(records, None)):
            self.history.add(record.pop("scores"), record.pop("costs"))
            self.learner.keep({name.removeprefix("added."): tensor for name, tensor in record.items()})
        if self.learned and self.learner.state():
            self.learner.load_state(self.folder.state(self.learned - 1))

    def _write_result(self) -> dict[str, Any]:
        self.folder.commit_inputs(self.scenario.kind, Preprocessing.of(self.scenario.dataset))
        save(self.learner.finished_model(), self.folder.model)
        summary = self.history.summary()
        summary["peak_bytes"] = max(summary["peak_bytes"], _peak_bytes(self.device))
        if self.stage_seconds:
            summary["pretraining_seconds"] = spent = sum(self.stage_seconds)
            summary |= {name: summary[name] + spent for name in ("seconds", "train_seconds")}
        circumstances = {
            "task_given": self.learner.task_given,
            "settings": self.settings,
            "classes": self.scenario.dataset.classes,
            "data_notes": list(self.scenario.dataset.notes),
            "threads": torch.get_num_threads(),
            "ranks": self.ranks.count,
        }
        result = self.description | circumstances | self.learner.report() | self.learner.costs()
        result |= {"stored_bytes": self.folder.model.stat().st_size} | summary
        self.folder.write_json("result.json", result)
        return result


def _check_model(request: Request, kind: type[Learner]) -> None:
    if not request.settings.get("model"):
        return
    if not kind.takes_model:
        subject = f"the plain baseline of {request.method}" if request.plain else request.method
        raise ValueError(f"{subject} has a network of its own, and takes no --model")
    if widths := sorted(request.settings.keys() & {"hidden", "channels"}):
        raise ValueError(f"--set {widths[0]} shapes the network that --model replaces; leave one out")


def _checksum(scenario: Scenario) -> int:
    """So that a run can resume from the same data in another place, and not from other data in the same."""
    checksum = 0
    for examples in filter(None, (scenario.dataset.train, scenario.dataset.test, scenario.earlier)):
        for tensor in examples.images, examples.labels:
            checksum = zlib.crc32(tensor.numpy().data, checksum)
    return checksum


def _peak_bytes(device: torch.device) -> int:
    """On the CPU, of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return process_peak_bytes()
