"""`sparsecl calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import prepare_output


def calibrate(
    file: Annotated[Path, Argument(help="Write the costs here, as JSON.")],
    cases: Annotated[int, Option(min=50, help="How many sizes of each op to time.")] = 300,
) -> None:
    """Measure what each CPU kernel costs on this machine, so that calls choose among them better."""
    from ..benchmarks import calibration
    from .terminal import with_progress

    prepare_output("FILE", file)
    for check in calibration.calibrate(file, cases, with_progress):
        print(
            f"{check.dtype}, threads: {check.threads}. On sizes held out, the chosen kernel took "
            f"{check.mean_regret:.2f}x the time of the best, and {check.worst_regret:.1f}x at worst."
        )
    print(f"Set SPARSECL_COSTS={file.resolve()} to use these costs.")
