"""The `sparsecl` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import re
import sys
from collections.abc import Sequence

import typer

from .bench import bench
from .calibrate import calibrate
from .compress import compress
from .info import info
from .profile import profile
from .run import run
from .suite import suite
from .widths import widths

# torch has no one exception for a size that it cannot allocate.
_TOO_LARGE = re.compile("allocate|out of memory|overflow", re.IGNORECASE)

app = typer.Typer(
    help="Fast kernels for sparse and continual learning in PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (compress, bench, profile, calibrate, widths, run, suite, info):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sparsecl")
    except (ValueError, OSError) as mistake:
        _fail(str(mistake))
    except (MemoryError, OverflowError, RuntimeError, TypeError) as error:
        if not (isinstance(error, MemoryError | OverflowError) or _TOO_LARGE.search(str(error))):
            raise
        cause = str(error).partition("\n")[0] or "none is left"
        _fail(f"these sizes need more memory than there is ({cause})")


def _fail(message: str) -> None:
    print(f"Error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(1)
