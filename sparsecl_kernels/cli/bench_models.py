"""`sparsecl bench models`."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..benchmarks.engines.subjects import Subject

_INSTALL = "pip install 'sparsecl_kernels[engines]'"


def chosen_subjects(
    words: list[str], model: Path | None, dense: str | None, data: Path | None
) -> "list[Subject]":
    from ..benchmarks.engines.subjects import SUBJECTS, Subject

    known = {subject.label.lower(): subject for subject in SUBJECTS}
    if unknown := [word for word in words if word.lower() not in known]:
        raise ValueError(
            f"a model must be one of {', '.join(known)}, or be given by --dense; got {unknown[0]!r}"
        )
    subjects = [known[word.lower()] for word in words] + ([Subject(Path(dense).name, dense)] if dense else [])
    if (model or data) and len(subjects) != 1:
        raise ValueError("--model and --data are for one model: name it, or give its dense form with --dense")
    if model is not None and not (model / "config.json").is_file():
        raise ValueError(f"--model must be a folder that save_pretrained wrote; {model} has no config.json")
    if data is not None and not data.exists():
        raise ValueError(f"--data must be a file or a folder; {data} does not exist")
    return [replace(each, compressed=model, data=data) for each in subjects or SUBJECTS]


def race_models(
    subjects: "list[Subject]",
    without: list[str],
    cache: Path | None,
    seconds: float,
    write: Callable[[object], None],
) -> None:
    """`write` gets the results so far after each model."""
    import pooch
    import torch

    from ..benchmarks.engines.contenders import ENGINES, OURS
    from ..benchmarks.engines.race import race
    from ..benchmarks.environment import describe_environment, summarise_hardware
    from .terminal import console

    if not find_spec("transformers"):
        raise ValueError(f"`bench models` needs transformers; run `{_INSTALL}`")
    wanted = [
        each
        for each in ENGINES
        if each is OURS or not any(word.lower() in each.name.lower() for word in without)
    ]
    screen, results = console(), []
    screen.print(summarise_hardware(torch.device("cpu")))
    if absent := [each.name for each in wanted if not each.is_installed()]:
        screen.print(f"Not installed, and so left out: {', '.join(absent)}. To race them, run `{_INSTALL}`")
    engines = [each for each in wanted if each.is_installed()]
    for subject in subjects:
        result = race(subject, engines, cache or Path(pooch.os_cache("sparsecl_kernels"), "engines"), seconds)
        screen.print(result)
        results.append(result.to_json())
        write({"environment": describe_environment(), "results": results})
