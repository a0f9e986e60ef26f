"""One engine with one model, in a process of its own, so that no two thread pools meet."""

import contextlib
import hashlib
import io
import logging
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...baselines.engines import WITHOUT_TELEMETRY, Inputs, Runner
from .contenders import Engine
from .subjects import Subject

_CALIBRATION_BATCHES = 16
_TRIAL_SECONDS = 0.15
_SCORES = f"outputs{os.environ.get('ONEDNN_MAX_CPU_ISA', '')}.pt"  # int8 sums may saturate on AVX2


class Session:
    """Baselines are converted and scored once, and kept in `cache`. Pruned models are made afresh."""

    def __init__(self, engine: Engine, subject: Subject, cache: Path, scratch: Path) -> None:
        self.engine, self.subject, self.cache, self.scratch = engine, subject, cache, scratch
        self.batches = subject.scored_inputs()
        self.timed: dict[tuple[int, ...], Any] = {}

    def store(self) -> int:
        """Returns the model's bytes on disk."""
        self.folder = self.scratch / "model"
        kept = self.cache / self._key()
        if not kept.exists():
            self.folder.mkdir()
            calibration = self.batches[:_CALIBRATION_BATCHES] or [
                self.subject.random_inputs(self.subject.shapes()[0])
            ]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                self.engine.store(self.subject, calibration, self.folder)
        if not self.engine.is_pruned:
            self.folder = kept if kept.exists() else self.folder.rename(kept)
        size = sum(each.stat().st_size for each in self.folder.iterdir() if each.suffix != ".pt")
        if size:
            self.runners = self.engine.open(self.subject, self.folder)
        return size

    def _key(self) -> str:
        digest = hashlib.sha256(
            repr((self.engine.name, self.engine.versions(), self.subject.identity())).encode()
        )
        for tensor in (each for inputs in self.batches for each in inputs):
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:20]

    def outputs(self) -> Any:
        """A row for each scored sample: its logits, or its first token's features."""
        if not self.batches:
            return None
        if not (path := self.folder / _SCORES).exists():
            *_, (_, run) = self.runners(self.batches[0])
            outputs = (torch.as_tensor(run(inputs)) for inputs in self.batches)
            rows = torch.cat(
                [(each[:, 0] if each.dim() == 3 else each.flatten(1)).clone() for each in outputs]
            )
            torch.save(rows, unfinished := self.scratch / _SCORES)
            unfinished.rename(path)
        scored: Tensor = torch.load(path)
        return scored.numpy()

    def tune(self, shape: tuple[int, ...]) -> str:
        """Keeps the fastest of the engine's settings for this shape, and names it."""
        inputs = self.subject.random_inputs(shape)
        runners = dict(self.runners(inputs))
        best = min(runners, key=lambda name: statistics.median(_times(runners[name], inputs, _TRIAL_SECONDS)))
        self.timed[shape] = partial(_times, runners[best], inputs)
        return best

    def sample(self, shape: tuple[int, ...], seconds: float) -> list[float]:
        return self.timed[shape](seconds)


def _times(run: Runner, inputs: Inputs, seconds: float) -> list[float]:
    """Of calls for about `seconds`, after one that brings the weights back into the cache."""
    run(inputs)
    marks = [time.perf_counter()]
    while len(marks) < 2 or marks[-1] - marks[0] < seconds:
        run(inputs)
        marks.append(time.perf_counter())
    return [end - start for start, end in pairwise(marks)]


_session: list[Session] = []


def _start(threads: int, *arguments: Any) -> None:
    os.environ.update(WITHOUT_TELEMETRY)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)
    _session.append(Session(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_session[0], method)(*arguments)


class Worker(contextlib.AbstractContextManager["Worker"]):
    """`worker.ask("tune", shape)` calls that method of its `Session`, and waits for the answer."""

    def __init__(self, engine: Engine, subject: Subject, cache: Path) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory(dir=cache)
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        arguments = engine, subject, cache, Path(self._scratch.name)
        self._started = self._process.submit(_start, torch.get_num_threads(), *arguments)

    def ask(self, method: str, *arguments: Any) -> Any:
        self._started.result()
        return self._process.submit(_call, method, *arguments).result()

    def __exit__(self, *_: object) -> None:
        self._process.shutdown(cancel_futures=True)
        self._scratch.cleanup()
