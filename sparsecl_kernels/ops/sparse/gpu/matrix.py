"""A pattern as the kernels see it, from either side."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.pattern import entry_rows, index_dtypes
from ....runtime.gpu.plans import device_plan
from ....runtime.gpu.primitives import Pointer, Scalar, Tile
from ....runtime.plans import Plan


class Matrix(NamedTuple):
    """`source` is where each entry's value lies, unless that is the entry's own position."""

    crow: Tensor
    col: Tensor
    columns: int
    source: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.crow.shape[0] - 1

    @property
    def nnz(self) -> int:
        return self.col.shape[0]

    def plan(self, build: Callable[..., Plan], *settings: Hashable) -> Plan:
        """`build(col, crow, columns, *settings)`, made once."""
        return device_plan((self.col, self.crow), build, self.columns, *settings)

    def in_order(self, values: Tensor) -> Tensor:
        return values if self.source is None else values.index_select(0, self.source)

    def transposed(self) -> "Matrix":
        return self.plan(_transpose)


def coordinates(col: Tensor, crow: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """The int64 row and column of each entry, in bounds whatever the indices hold."""
    return entry_rows(crow.clamp(0, len(col)), len(col)), col.long().clamp(0, columns - 1)


def offsets_of(ascending: Tensor, count: int) -> Tensor:
    """Where each of `count` values starts in a sorted tensor, and where the last ends."""
    return torch.searchsorted(ascending, torch.arange(count + 1, device=ascending.device))


def _transpose(col: Tensor, crow: Tensor, columns: int) -> Matrix:
    rows = len(crow) - 1
    row, column = coordinates(col, crow, columns)
    column, source = column.sort(stable=True)
    wide, narrow = index_dtypes(len(col), rows)
    return Matrix(offsets_of(column, columns).to(wide), row[source].to(narrow), rows, source.to(wide))


@triton.jit
def row_bounds(crow: Pointer, row: Scalar, nnz: Scalar) -> tuple[Scalar, Scalar]:
    """Where a row's entries start and end, in bounds whatever `crow` holds."""
    end = tl.minimum(tl.maximum(tl.load(crow + row + 1), 0), nnz)
    return tl.minimum(tl.maximum(tl.load(crow + row), 0), end), end


@triton.jit
def within(column: Tile, columns: Scalar) -> Tile:
    """Loaded columns as int32, in bounds whatever they were."""
    return tl.minimum(column.to(tl.int32).to(tl.uint32), tl.cast(columns - 1, tl.uint32)).to(tl.int32)
