"""A progress bar on standard error, where that is a terminal or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives `report(done, note)`."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    screen = Console(stderr=True)
    leads = not dist.is_initialized() or dist.get_rank() == 0
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}", markup=False)
    hidden = not (leads and (screen.is_terminal or screen.is_jupyter))
    with Progress(*columns, console=screen, auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note, refresh=True)
