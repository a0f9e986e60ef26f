"""`sparsecl run`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .options import usable_device

if TYPE_CHECKING:
    from ..experiments.run.runner import Run

Scenario = Annotated[
    str | None,
    Option(
        help="mnist, fashion-mnist or cifar100, alone or after permuted-, split-, incremental- or rotated-; "
        "or whole, permuted, split, incremental or rotated over your own --data; or omniglot, omniglot-84, "
        "omniglot-5-way-1-shot (also 20-way and 5-shot) or sequences. Each method has a default."
    ),
]
Tasks = Annotated[int | None, Option(min=1, help="How many tasks; each scenario has a default.")]
Data = Annotated[
    Path | None,
    Option(
        help="Your own .npz file or folders of images, or where a public data set lies. Without it: download."
    ),
]
Model = Annotated[
    str | None,
    Option(
        help="The network: a ResNet such as resnet20 or resnet18-w20, or your own module:function, which "
        "takes num_classes. Each method has a default."
    ),
]
Seed = Annotated[int, Option(min=0)]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting of the method. Repeat it.")
]


def run(
    method: Annotated[
        str,
        Argument(
            help="supsup, edge-popup, piggyback; l0, k-winners, dpf, snip, early-bird, rewind, rigl, set; "
            "finetune, joint, replay, ewc, si, mas, selfless, clnp, ucb, ucb-prune, dendrites; oml, anml, "
            "maml, reptile or temporal-memory."
        ),
    ],
    scenario: Scenario = None,
    tasks: Tasks = None,
    data: Data = None,
    model: Model = None,
    seed: Seed = 0,
    device: Device = "cpu",
    out: Annotated[Path | None, Option(help="Where to write. By default, a new folder in ./runs.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on after the last finished task.")] = False,
    assignments: Assignments = None,
    validate: Annotated[bool, Option("--validate", help="Test on held-out training data.")] = False,
    test_images: Annotated[int | None, Option(min=1, help="The most to test on, for each task.")] = None,
    plain: Annotated[bool, Option("--plain", help="Run the method's baseline in plain PyTorch.")] = False,
) -> None:
    """Run one method on real data."""
    from ..experiments.run.metrics import setting_of
    from ..experiments.run.plots import plot_run
    from ..experiments.run.ranks import joined
    from ..experiments.run.runner import Request, Run
    from ..runtime.units import format_bytes, format_seconds

    usable_device(device)
    request = Request(
        method,
        scenario,
        tasks,
        data,
        seed,
        device,
        assigned(assignments, model),
        validate,
        test_images,
        plain,
    )
    out = out or default_folder(method, resume)
    if resume and not (out / "run.json").exists():
        raise ValueError(
            f"there is no run to resume in {out}; give its --out, or leave out --resume to start one"
        )
    with joined() as ranks:
        current = Run(request, out, resume, ranks)
        for note in current.scenario.dataset.notes if ranks.leads else ():
            print(note, file=sys.stderr)
        try:
            _pretrain(current)
            with _progress(current) as after_task:
                result = current.finish(after_task)
        except (KeyboardInterrupt, OSError):
            print(f"Stopped. What was finished is in {out}: --resume goes on from there.", file=sys.stderr)
            raise
    if ranks.leads:
        plot_run(result, out / "accuracy.png")
        print(
            f"{method} on {setting_of(result)}: "
            f"{result['tested_on']} accuracy {result['accuracy']:.2%}, "
            f"forgetting {result['forgetting']:.2%}\n"
            f"{format_seconds(result['seconds'])} ({format_seconds(result['train_seconds'])} training), "
            f"peak memory {format_bytes(result['peak_bytes'])}, "
            f"stored {format_bytes(result['stored_bytes'])}"
        )
        print(*current.learner.remarks(result), f"Wrote {out / 'result.json'}", sep="\n")


def assigned(assignments: list[str] | None, model: str | None) -> dict[str, str]:
    """The settings, of which `--model` is one."""
    if model and ":" in model:
        sys.path.append(str(Path.cwd()))  # for the user's module, which an installed command would not find
    for text in assignments or []:
        if "=" not in text:
            raise ValueError(f"--set must be NAME=VALUE; got {text!r}")
    return dict(text.split("=", 1) for text in assignments or []) | ({"model": model} if model else {})


def default_folder(name: str, resume: bool = False) -> Path:
    """The first of runs/NAME-1, runs/NAME-2 ... that is free or, to resume, the last that is not."""
    free = next(number for number in count(1) if not Path("runs", f"{name}-{number}").exists())
    return Path("runs", f"{name}-{max(free - resume, 1)}")


def _pretrain(current: "Run") -> None:
    from datetime import timedelta

    from .terminal import console

    for _ in current.pretraining():
        done, total = len(current.stage_seconds), current.learner.stages
        left = timedelta(seconds=round(sum(current.stage_seconds) / done * (total - done)))
        console(stderr=True).print(f"pre-training {done}/{total}: {left} left")


@contextmanager
def _progress(current: "Run") -> Iterator[Callable[[], None]]:
    """A bar on a terminal; in a log, a line for each fiftieth of the tasks."""
    from datetime import timedelta

    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from .terminal import console

    screen, total = console(stderr=True), current.scenario.tasks
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    hidden = not (screen.is_terminal and current.ranks.leads)
    with Progress(*columns, console=screen, auto_refresh=False, transient=True, disable=hidden) as progress:
        bar = progress.add_task("", total=total, completed=current.learned)

        def after_task() -> None:
            history, learned = current.history, current.learned
            left = timedelta(seconds=round(history.seconds / learned * (total - learned)))
            news = f"{history.rows[-1][-1]:.2%} on the newest, {left} left"
            progress.update(bar, completed=learned, description=news, refresh=True)
            if hidden and current.ranks.leads and learned % -(-total // 50) == 0:
                screen.print(f"task {learned}/{total}: {news}")

        yield after_task
