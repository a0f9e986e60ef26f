"""Real patterns, in the `.smtx` format of the Deep Learning Matrix Collection.

A file has three lines: `rows, columns, non-zeros`; the row offsets; the column indices.
"""

from pathlib import Path

import torch

from ..experiments.data.unpacking import DAMAGE, first_bytes
from ..formats.pattern import Pattern, from_positions

# The dense baseline needs the whole matrix: 4 GB at this size.
_MOST_ELEMENTS = 1 << 30
# Of text: no more is unpacked than the header can account for.
MOST_BYTES, _BYTES_A_NUMBER, _SPARE_BYTES = 1 << 28, 24, 1 << 16
_LAYOUT = "it must have three lines: `rows, columns, non-zeros`, row offsets and column indices"


def read_smtx(path: Path) -> Pattern:
    """Reads a file, gzipped or not. One that is damaged raises ValueError."""
    path.open("rb").close()  # a missing file is not a damaged one
    try:
        rows, columns, count = _header(_lines(first_bytes(path, _SPARE_BYTES)))
        most = min(_SPARE_BYTES + _BYTES_A_NUMBER * (rows + count), MOST_BYTES)
        if len(data := first_bytes(path, most + 1)) > most:
            raise ValueError(f"with this header it may hold at most {most:,} bytes")
        return _parse(_lines(data), rows, columns, count)
    except DAMAGE as error:
        raise ValueError(f"{path} is not a valid .smtx file: {error}") from error


def check_size(rows: int, columns: int, count: int) -> None:
    if min(rows, columns) < 1 or rows * columns > _MOST_ELEMENTS:
        raise ValueError(f"its matrix must have from 1 to 2^30 elements; the header says {rows} x {columns}")
    if not 0 <= count <= rows * columns:
        raise ValueError(f"a {rows} x {columns} matrix cannot have {count} non-zeros")


def _lines(data: bytearray) -> list[list[str]]:
    return [line.replace(",", " ").split() for line in data.decode("utf-8-sig").splitlines() if line.strip()]


def _header(lines: list[list[str]]) -> tuple[int, int, int]:
    if not lines or len(lines[0]) != 3:
        raise ValueError(_LAYOUT)
    rows, columns, count = map(int, lines[0])
    check_size(rows, columns, count)
    if 2 * (rows + count) > MOST_BYTES:
        raise ValueError(f"it may hold at most 2^28 bytes, too few for {rows} rows and {count} non-zeros")
    return rows, columns, count


def _parse(lines: list[list[str]], rows: int, columns: int, count: int) -> Pattern:
    if len(lines) not in (2, 3):
        raise ValueError(_LAYOUT)
    crow, col = (torch.tensor(list(map(int, line)), dtype=torch.int64) for line in [*lines, []][1:3])
    if len(crow) != rows + 1 or len(col) != count:
        raise ValueError(
            f"the header calls for {rows + 1} row offsets and {count} column indices; "
            f"got {len(crow)} and {len(col)}"
        )
    if crow[0] != 0 or crow[-1] != count or crow.min() < 0 or (crow.diff() < 0).any():
        raise ValueError(f"its row offsets must rise from 0 to {count}")
    if ((col < 0) | (col >= columns)).any():
        raise ValueError(f"its column indices must be between 0 and {columns - 1}")
    positions = (torch.repeat_interleave(crow.diff()) * columns + col).unique()
    if len(positions) != count:
        raise ValueError("a row names one column twice")
    return from_positions(positions, (rows, columns))
