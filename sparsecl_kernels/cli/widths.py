"""`sparsecl widths`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import prepare_plot


def widths(
    plot: Annotated[Path, Argument(help="Draw the curves here (.png, .svg or .pdf).")],
    widest: Annotated[int, Option(min=1024, help="The last width.")] = 1 << 20,
    seconds: Annotated[float, Option(min=0, help="How long to time each width.")] = 0.3,
) -> None:
    """Plot a wide layer's time and memory against its width, beside stored indices and a dense layer."""
    from ..benchmarks.widths import NAMES, NARROWEST, costs_at, plot_widths
    from ..runtime.units import format_bytes, format_seconds

    prepare_plot(plot)
    costs, width = {}, NARROWEST
    while width <= widest:
        costs[width] = costs_at(width, seconds)
        for name, cost in costs[width].items():
            sizes = f"holds {format_bytes(cost.held_bytes)}, peak {format_bytes(cost.peak_bytes)}"
            print(f"{width:>9,} {NAMES[name]:<15} {format_seconds(cost.seconds)}, {sizes}", flush=True)
        width *= 4
    plot_widths(costs, plot)
