"""`sparsecl info`."""


def info() -> None:
    """Show versions, back ends, instruction set, threads and devices."""
    from rich.table import Table

    from ..benchmarks.environment import describe_environment
    from .terminal import console

    table = Table.grid(padding=(0, 2))
    for key, value in describe_environment().items():
        shown = ", ".join(value) if isinstance(value, list) else value
        table.add_row(key.replace("_", " "), str(shown or "none"))
    console().print(table)
