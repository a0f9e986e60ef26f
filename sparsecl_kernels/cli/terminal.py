"""Printing. Nothing is read as markup, so names and paths appear as they were typed."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Item = TypeVar("Item")


def console(*, stderr: bool = False, widest: int = 110) -> Console:
    made = Console(markup=False, emoji=False, highlight=False, stderr=stderr)
    made.width = min(made.width, widest) if made.is_terminal else widest
    return made


def with_progress(items: Sequence[Item], describe: Callable[[Item], str]) -> Iterator[Item]:
    """Yields the items under a progress bar, drawn only between them: a drawing thread spoils timings."""
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    screen = console(stderr=True)
    with Progress(
        *columns, console=screen, auto_refresh=False, transient=True, disable=not screen.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=describe(item), refresh=True)
            yield item
