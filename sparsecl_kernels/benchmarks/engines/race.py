"""Runs the engines on one model, and reports each one's accuracy, size and time."""

import os
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.console import Group
from rich.table import Table
from torch import Tensor

from .contenders import DENSE, OURS, PRUNED, RIVALS, Engine
from .subjects import Subject
from .worker import Worker

_ROUNDS = 5
_SETTLING_SECONDS = 0.03  # for the last engine's threads to stop spinning
_CAPS = ("SPARSECL_ISA", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")


@dataclass
class Entry:
    """`agreement` is with the dense model: the share of equal top classes, or else the mean cosine."""

    megabytes: float
    versions: dict[str, str]
    accuracy: float | None = None
    agreement: float | None = None
    milliseconds: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    label: str
    dense: str
    pruning: str
    scored_samples: int
    caps: dict[str, str]
    entries: dict[str, Entry]
    agreement_with_pruned_float32: float | None = None

    def speedups(self) -> dict[str, float]:
        """For each shape, over the faster dense int8 engine."""
        rivals = [self.entries[each.name].milliseconds for each in RIVALS if each.name in self.entries]
        ours = self.entries[OURS.name].milliseconds if rivals else {}
        return {shape: min(rival[shape] for rival in rivals) / time for shape, time in ours.items()}

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"speedups": self.speedups()}

    def __rich__(self) -> Group:
        table = Table("engine", box=None, pad_edge=False)
        for heading in (
            "accuracy",
            "agreement",
            "MB",
            *(f"{each} ms" for each in self.entries[OURS.name].milliseconds),
        ):
            table.add_column(heading, justify="right")
        for name, entry in self.entries.items():
            shares = ("-" if each is None else f"{each:.1%}" for each in (entry.accuracy, entry.agreement))
            times = (f"{each:.3g}" if each < 100 else f"{each:.0f}" for each in entry.milliseconds.values())
            table.add_row(name, *shares, f"{entry.megabytes:.0f}", *times)
        if speedups := self.speedups():
            table.add_row("over dense int8", "", "", "", *(f"{each:.2f}x" for each in speedups.values()))
        share = self.agreement_with_pruned_float32
        notes = [] if share is None else [f"int8 agrees with the pruned float32 model to {share:.1%}"]
        return Group(f"\n{self.label}, {self.pruning}", table, *notes)


def race(subject: Subject, engines: Sequence[Engine], cache: Path, seconds: float) -> Result:
    """Each engine runs alone, for about `seconds` a shape in all. They take turns, as machines drift."""
    with ExitStack() as stack:
        started = {engine: stack.enter_context(Worker(engine, subject, cache)) for engine in engines}
        sizes = {engine: worker.ask("store") for engine, worker in started.items()}
        workers = {engine: worker for engine, worker in started.items() if sizes[engine]}
        entries = {engine: Entry(sizes[engine] / 1e6, engine.versions()) for engine in workers}
        outputs = {engine: worker.ask("outputs") for engine, worker in workers.items()}
        for shape in subject.shapes() if seconds else ():
            _time(shape, workers, entries, seconds)

    pruning = (
        f"pruned by magnitude to density {subject.density}" if subject.compressed is None else "as given"
    )
    caps = {name: os.environ[name] for name in _CAPS if name in os.environ}
    result = Result(
        subject.label, subject.dense, pruning, 0, caps, {each.name: entries[each] for each in entries}
    )
    if subject.data is not None:
        _score(result, subject, {engine: torch.as_tensor(each) for engine, each in outputs.items()})
    return result


def _time(
    shape: tuple[int, ...], workers: dict[Engine, Worker], entries: dict[Engine, Entry], seconds: float
) -> None:
    name, samples = "x".join(map(str, shape)), {engine: list[float]() for engine in workers}
    for engine, worker in workers.items():
        entries[engine].settings[name] = worker.ask("tune", shape)
    for _ in range(_ROUNDS):
        for engine, worker in workers.items():
            if engine is not DENSE or sum(samples[engine]) < seconds:  # one call of it can outlast them all
                time.sleep(_SETTLING_SECONDS)
                samples[engine] += worker.ask("sample", shape, seconds / _ROUNDS)
    for engine, times in samples.items():
        entries[engine].milliseconds[name] = statistics.median(times) * 1e3


def _score(result: Result, subject: Subject, outputs: dict[Engine, Tensor]) -> None:
    def agreement(first: Engine, second: Engine) -> float | None:
        if second not in outputs:
            return None
        if subject.is_classifier():
            return float((outputs[first].argmax(1) == outputs[second].argmax(1)).double().mean())
        return float(torch.cosine_similarity(outputs[first], outputs[second]).mean())

    labels = subject.labels()
    result.scored_samples = len(outputs[OURS])
    result.agreement_with_pruned_float32 = agreement(OURS, PRUNED)
    for engine, rows in outputs.items():
        entry = result.entries[engine.name]
        entry.agreement = agreement(engine, DENSE)
        entry.accuracy = None if labels is None else float((rows.argmax(1) == labels).double().mean())
