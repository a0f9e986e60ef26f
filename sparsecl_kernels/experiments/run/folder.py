"""A run's folder: its settings, a checkpoint a task, and its results."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from ...io.file_format import DRAFTS, Checkpoint, read, write
from ..data.preprocessing import Preprocessing
from ..learners.bases.learner import Tensors

_FORMAT_VERSION = 1


class RunFolder:
    """A task is finished once its file under `tasks` exists, and every file appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings, self._pretraining = path / "run.json", path / "pretraining.safetensors"
        self._inputs, self.model = path / "inputs.json", path / "model.safetensors"

    def check_free(self, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out must name a folder; {self.path} is a file")
        taken = [
            name for name in ("result.json", "model.safetensors", "tasks") if (self.path / name).exists()
        ]
        if self._settings.exists() and not resume:
            raise ValueError(
                f"{self.path} already holds a run; pass --resume to go on with it, or another --out"
            )
        if taken and not self._settings.exists():
            raise ValueError(f"{self.path} already holds {taken[0]}, and no run.json; pass another --out")

    def settings(self) -> dict[str, Any]:
        """Those of the run here, or none."""
        return _read_json(self._settings) if self._settings.exists() else {}

    def inputs(self) -> tuple[str, Preprocessing]:
        """Of a finished run: its kind of scenario, and how its examples became inputs."""
        if not self._settings.exists():
            raise ValueError(f"there is no run in {self.path}: it has no {self._settings.name}")
        if missing := [each.name for each in (self.model, self._inputs) if not each.exists()]:
            raise ValueError(f"{self.path} has no {missing[0]} yet; repeat its command with --resume")
        contents = _read_json(self._inputs)
        try:
            return contents["kind"], TypeAdapter(Preprocessing).validate_python(contents)
        except (KeyError, ValueError) as error:
            raise ValueError(f"{self._inputs} is damaged: {error}") from error

    def commit_inputs(self, kind: str, preprocessing: Preprocessing) -> None:
        self.write_json(self._inputs.name, {"kind": kind, **asdict(preprocessing)})

    def open(self, settings: dict[str, Any], defaults: dict[str, Any], resume: bool) -> None:
        """Starts a run here, or checks that the one here has the same settings.

        A setting that is newer than the run counts as having had its value in `defaults`.
        """
        self._claim()
        self.check_free(resume)  # another run may have begun while the data were read
        settings = json.loads(json.dumps({"format_version": _FORMAT_VERSION, **settings}))
        if self._settings.exists():
            earlier = self.settings()
            earlier |= json.loads(json.dumps(defaults)) | earlier
            changes = [
                f"{name} was {value} and is now {settings.get(name)}"
                for name, value in earlier.items()
                if value != settings.get(name)
            ]
            if changes:
                raise ValueError(f"cannot resume {self.path} with other settings: {'; '.join(changes)}")
        else:
            self.write_json(self._settings.name, settings)
        (self.path / "tasks").mkdir(exist_ok=True)
        for draft in *self.path.glob(f"{DRAFTS}*"), *self.path.glob(f"tasks/{DRAFTS}*"):  # left by a kill
            shutil.rmtree(draft)

    def _claim(self) -> None:
        """Until this object or its process ends, however it ends. Runs in one process share the lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path.resolve() / ".lock", thread_local=False, is_singleton=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}; pass another --out") from None

    def commit(self, number: int, record: Tensors, state: Tensors) -> None:
        if state:
            _write(state, self._state(number))
        _write(record, self._record(number))
        self._state(number - 1).unlink(missing_ok=True)

    def commit_pretraining(self, state: Tensors) -> None:
        _write(state, self._pretraining)

    def pretraining(self) -> Tensors:
        """The state after the latest stage of pre-training, if there was one."""
        return read(self._pretraining).tensors if self._pretraining.exists() else {}

    def records(self) -> Iterator[Tensors]:
        number = 0
        while self._record(number).exists():
            yield read(self._record(number)).tensors
            number += 1

    def state(self, number: int) -> Tensors:
        return read(self._state(number)).tensors

    def write_json(self, name: str, contents: dict[str, Any]) -> None:
        """An entry a line, which keeps thousands of accuracies readable."""
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items()]
        draft = self.path / f".{name}.draft"
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write("{\n" + ",\n".join(lines) + "\n}\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:  # a full disk names no file
            raise OSError(f"cannot write {self.path / name}: {error}") from error
        draft.replace(self.path / name)

    def _record(self, number: int) -> Path:
        return self.path / "tasks" / f"{number:05}.safetensors"

    def _state(self, number: int) -> Path:
        return self.path / f"state-{number:05}.safetensors"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _write(tensors: Tensors, path: Path) -> None:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write(Checkpoint(copies, {}, {}, []), path)
