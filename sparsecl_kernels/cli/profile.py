"""`sparsecl profile`."""

from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from typer import Argument, Option

from ..runtime.checks import check_choice
from ..runtime.units import format_bytes, format_number, format_seconds
from .options import prepare_plot, usable_device

if TYPE_CHECKING:
    from rich.table import Table

    from ..benchmarks.case import Result

_DTYPES = ("float32", "bfloat16", "float16")


def profile(
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="A Hugging Face name or folder.")] = None,
    in_features: Annotated[int | None, Option("--in", min=1, help="The layer's inputs.")] = None,
    out_features: Annotated[int | None, Option("--out", min=1, help="The layer's outputs.")] = None,
    batch: Annotated[
        int | None, Option(min=1, help="Rows in a call: 256 for a layer, 8 for a model.")
    ] = None,
    length: Annotated[int, Option(min=1, help="Tokens in each text, for a model.")] = 128,
    density: Annotated[
        float | None, Option(min=0, max=1, help="Prune the model by magnitude first, to see its speed.")
    ] = None,
    train: Annotated[bool, Option("--train", help="Time the backward pass too.")] = False,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    seconds: Annotated[float, Option(min=0, help="How long to time each density.")] = 0.3,
    plot: Annotated[Path | None, Option(help="Draw the curves here (.png, .svg or .pdf).")] = None,
    regions: Annotated[
        Path | None, Option("--map", help="Time batches from 1 to 1,024 too, and map where dense wins.")
    ] = None,
) -> None:
    """Time each layer of a model, or find the density at which a sparse layer breaks even."""
    from ..benchmarks.case import measure
    from ..benchmarks.densities import Workload, break_even, savings, speedups
    from ..benchmarks.environment import summarise_hardware
    from .terminal import console, with_progress

    where = usable_device(device)
    check_choice("--dtype", dtype, _DTYPES)
    if name is not None:
        if in_features or out_features or train or plot or regions:
            raise ValueError("--in, --out, --train, --plot and --map are for a layer; got them with MODEL")
        return _profile_model(name, batch or 8, length, density, where, getattr(torch, dtype))
    if in_features is None or out_features is None or density is not None:
        raise ValueError("give either MODEL, perhaps with --density, or a layer's --in and --out")
    batch = batch or 256
    workload = Workload(in_features, out_features, batch, train, getattr(torch, dtype))
    workload.check_fits(where)
    prepare_plot(plot)
    prepare_plot(regions, "--map")
    mapped = [] if regions is None else workload.at_every_batch()
    for each in mapped:
        each.check_fits(where)
    densities = with_progress(workload.densities(), lambda density: f"density {density:.3g}")
    results = {density: measure(workload.case(density), where, seconds) for density in densities}

    screen = console()
    screen.print(f"SparseLinear {workload}\n{summarise_hardware(where)}", _table(results, batch))
    screen.print(_verdict("faster", break_even(speedups(results))))
    screen.print(_verdict("smaller", break_even(savings(results))))
    if plot is not None:
        from ..benchmarks.plots import plot_densities

        plot_densities(workload, results, where, plot)
    if regions is not None:
        from ..benchmarks.plots import plot_regions

        cells = with_progress(
            list(product(mapped, results)), lambda cell: f"{cell[0]}, density {cell[1]:.3g}"
        )
        grid = {(each.batch, density): measure(each.case(density), where, seconds) for each, density in cells}
        plot_regions(workload, grid, where, regions)


def _profile_model(
    name: str, batch: int, length: int, density: float | None, device: torch.device, dtype: torch.dtype
) -> None:
    from ..benchmarks.environment import summarise_hardware
    from ..compress import sparsify_
    from ..profiling.profile import profile
    from .pretrained import load_model, made_up_batch

    model = load_model(name, dtype).to(device)
    if density is not None:
        sparsify_(model, density)
    with device:
        inputs = made_up_batch(model, batch, length)
    shape = "x".join(map(str, inputs[model.main_input_name].shape))
    print(f"{name}, a batch of {shape}\n{summarise_hardware(device)}\n{profile(model, **inputs)}")
    if density is not None:
        print("Pruning by magnitude shows the speed alone. `sparsecl compress` also keeps the accuracy.")


def _table(results: "dict[float, Result]", batch: int) -> "Table":
    from rich import box
    from rich.table import Column, Table

    headers = (
        "density",
        "sparse",
        "best dense",
        "speed-up",
        "quartiles",
        "over Linear",
        "rows/s",
        "bytes",
        "of dense",
    )
    table = Table(
        *(Column(header, justify="right") for header in headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for density, result in results.items():
        speedup, nbytes = result.speedups[result.best], result.nbytes
        table.add_row(
            f"{density:.3f}",
            *(format_seconds(result.seconds[name]) for name in ("ours", result.best)),
            f"{format_number(speedup.median)}x",
            f"{format_number(speedup.low)}-{format_number(speedup.high)}",
            f"{format_number(result.speedups['dense'].median)}x",
            f"{batch / result.seconds['ours']:,.0f}",
            format_bytes(nbytes["ours"]),
            f"{nbytes['ours'] / nbytes['dense']:.1%}",
        )
    return table


def _verdict(better: str, density: float | None) -> str:
    if density is None or density == 1:
        return f"No break-even: sparse is {better} at {'every' if density else 'no'} density measured."
    return f"The break-even density is {density:.2g}: below it, sparse is {better}."
