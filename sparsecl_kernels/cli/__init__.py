"""The `sparsecl` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from collections.abc import Sequence

import typer

from .bench import bench
from .info import info
from .profile import profile
from .run import run
from .suite import suite
from .widths import widths

app = typer.Typer(
    help="Fast kernels for sparse and continual learning in PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (bench, profile, widths, run, suite, info):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sparsecl")
    except (ValueError, OSError) as mistake:
        print(f"Error: {' '.join(str(mistake).splitlines())}", file=sys.stderr)
        sys.exit(1)
