"""Which entries of a matrix exist."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import check_device, check_integer, check_tensor

Block = tuple[int, int]
UNSTRUCTURED = (1, 1)
_LARGEST_SIDE = 2**31 - 1


class Pattern:
    """The immutable sparsity pattern of a `(rows, columns)` matrix, in compressed sparse row (CSR) form.

    Build one with `from_mask` or `from_csr`, which check their arguments. The column indices of row `i` are
    `col[crow[i]:crow[i + 1]]`, in ascending order. `crow` is int32 unless `nnz` needs int64. `col` is int16
    for up to 32,768 columns, and int32 beyond. With `block`, every aligned block of that size is either full
    or empty; blocks at the edges may be smaller.

    >>> pattern = sk.Pattern.from_mask(torch.tensor([[True, False, True], [False, True, False]]))
    >>> pattern.crow.tolist(), pattern.col.tolist()
    ([0, 2, 3], [0, 2, 1])
    """

    def __init__(self, crow: Tensor, col: Tensor, shape: Sequence[int], block: Block | None = None) -> None:
        """Wraps valid indices without copying them. `from_mask` and `from_csr` are the usual ways in."""
        self.crow = crow
        self.col = col
        self.shape = torch.Size(shape)
        self.block = block

    @classmethod
    def from_mask(cls, mask: Tensor, block: Sequence[int] | None = None) -> "Pattern":
        """The True entries of a bool `(rows, columns)` tensor."""
        check_tensor("mask", mask)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be a bool tensor; got {mask.dtype}")
        if mask.dim() != 2:
            raise ValueError(f"mask must have 2 dimensions; got shape {tuple(mask.shape)}")
        if mask.is_meta:
            raise ValueError("a pattern needs a mask's or a weight's values; got one on the meta device")
        return from_positions(mask.reshape(-1).nonzero()[:, 0], mask.shape, block)

    @classmethod
    def from_csr(
        cls, crow: Tensor, col: Tensor, shape: Sequence[int], block: Sequence[int] | None = None
    ) -> "Pattern":
        """From integer row offsets `(rows + 1,)` and columns `(nnz,)`, strictly ascending in each row."""
        rows, columns = checked_shape(shape)
        check_csr(crow, col, rows, columns)
        return _with_block(narrowed(crow, col, (rows, columns)), block)

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return self.col.shape[0]

    @property
    def device(self) -> torch.device:
        """The device that holds the indices."""
        return self.col.device

    @property
    def nbytes(self) -> int:
        """The size of `crow` and `col` in bytes."""
        return self.crow.nbytes + self.col.nbytes

    def indices(self) -> Tensor:
        """int64 `(2, nnz)`: the row and column of each entry, in row-major order."""
        return torch.stack([entry_rows(self.crow, self.nnz), self.col.long()])

    def positions(self) -> Tensor:
        """int64 `(nnz,)`: where each entry lies in the flattened matrix."""
        return entry_rows(self.crow, self.nnz).mul_(self.shape[1]).add_(self.col)

    def to_mask(self) -> Tensor:
        """bool `(rows, columns)`: True at each entry."""
        mask = torch.zeros(self.shape.numel(), dtype=torch.bool, device=self.device)
        return mask.index_fill_(0, self.positions(), True).view(self.shape)

    def to(self, device: torch.device | str) -> "Pattern":
        """The same pattern on `device`."""
        return Pattern(self.crow.to(device=device), self.col.to(device=device), self.shape, self.block)

    def __repr__(self) -> str:
        block = f", block={self.block}" if self.block else ""
        return f"Pattern(shape={tuple(self.shape)}, nnz={self.nnz}{block}, device='{self.device}')"


def index_dtypes(nnz: int, columns: int) -> tuple[torch.dtype, torch.dtype]:
    """Those of `crow` and `col`."""
    return torch.int32 if nnz < 2**31 else torch.int64, torch.int16 if columns <= 2**15 else torch.int32


def entry_rows(crow: Tensor, nnz: int) -> Tensor:
    """The row of each entry, as int64. It stays in bounds whatever `crow` holds, and never synchronises."""
    starts = torch.zeros(nnz + 1, dtype=torch.int64, device=crow.device)
    later_rows = crow[1:-1].long()
    return starts.index_add_(0, later_rows, torch.ones_like(later_rows))[:nnz].cumsum_(0)


def narrowed(crow: Tensor, col: Tensor, shape: Sequence[int], block: Block | None = None) -> Pattern:
    """A pattern over copies of valid indices, in their narrowest types."""
    crow_dtype, col_dtype = index_dtypes(len(col), shape[1])
    return Pattern(crow.to(crow_dtype, copy=True), col.to(col_dtype, copy=True), shape, block)


def from_positions(positions: Tensor, shape: Sequence[int], block: Sequence[int] | None = None) -> Pattern:
    """From strictly ascending int64 positions in the flattened matrix."""
    rows, columns = checked_shape(shape)
    crow = torch.searchsorted(
        positions.contiguous(), torch.arange(rows + 1, device=positions.device) * columns
    )
    return _with_block(narrowed(crow, positions % max(columns, 1), shape), block)


def rewired(
    pattern: Pattern, keep: Tensor, grown: Tensor, block: Sequence[int] | None
) -> tuple[Pattern, Tensor, Tensor]:
    """The kept entries, merged with those at the positions `grown`. Sorting them all takes far more memory.

    With the new pattern come, for each of its entries, the old one's index and whether it is new instead.
    """
    kept, grown = keep.nonzero()[:, 0].to(pattern.crow.dtype), grown.sort().values
    positions = pattern.positions().index_select(0, kept)
    slots = torch.searchsorted(positions, grown).add_(torch.arange(len(grown), device=grown.device))
    is_new = keep.new_zeros(len(kept) + len(grown)).index_fill_(0, slots, True)
    positions = (
        positions.new_empty(is_new.shape).masked_scatter_(~is_new, positions).index_copy_(0, slots, grown)
    )
    if (repeats := positions[1:] == positions[:-1]).any():
        entry = divmod(int(positions[1:][repeats][0]), pattern.shape[1])
        raise ValueError(f"grow must hold distinct entries that are absent or dropped; {entry} is not one")
    source = kept.new_zeros(is_new.shape).masked_scatter_(~is_new, kept)
    return from_positions(positions, pattern.shape, block), source, is_new


def checked_block(block: Sequence[int] | None) -> Block | None:
    if block is None:
        return None
    if not isinstance(block, Sequence) or len(block) != 2:
        raise ValueError(f"block must be (rows, columns); got {block!r}")
    height, width = (check_integer("each side of block", side, 1, _LARGEST_SIDE) for side in block)
    return None if (height, width) == UNSTRUCTURED else (height, width)


def check_csr(crow: Tensor, col: Tensor, rows: int, columns: int) -> None:
    for name, index in ("crow", crow), ("col", col):
        check_tensor(name, index)
        if index.dtype not in (torch.int16, torch.int32, torch.int64):
            raise TypeError(f"{name} must be int16, int32 or int64; got {index.dtype}")
        if index.dim() != 1:
            raise ValueError(f"{name} must have 1 dimension; got shape {tuple(index.shape)}")
    check_device("col", col, "crow", crow)
    nnz = len(col)
    if len(crow) != rows + 1:
        raise ValueError(f"crow must have {rows + 1} elements for {rows} rows; got {len(crow)}")
    first, last = int(crow[0]), int(crow[-1])
    if first != 0 or last != nnz:
        raise ValueError(f"crow must run from 0 to the length of col, {nnz}; got {first} to {last}")
    if (falls := crow[1:] < crow[:-1]).any():
        raise ValueError(f"crow must never decrease; it does at row {int(falls.nonzero()[0])}")
    if not nnz:
        return
    low, high = map(int, col.aminmax())
    if low < 0 or high >= columns:
        raise ValueError(f"col must be between 0 and {columns - 1}; got {low if low < 0 else high}")
    disordered = torch.zeros(nnz + 1, dtype=torch.bool, device=col.device)
    disordered[1:-1] = col[1:] <= col[:-1]
    if disordered.index_fill_(0, crow.long(), False).any():
        row = int(entry_rows(crow, nnz)[disordered.nonzero()[0]])
        raise ValueError(f"col must be strictly ascending in each row; row {row} is not")


def checked_shape(shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns); got {shape!r}")
    rows, columns = (
        check_integer("each side of a pattern's shape", side, 0, _LARGEST_SIDE) for side in shape
    )
    return rows, columns


def _with_block(pattern: Pattern, block: Sequence[int] | None) -> Pattern:
    """Entries are distinct, so blocks are full if the corners that exist account for every entry."""
    block = checked_block(block)
    if block is None:
        return pattern
    (height, width), (rows, columns) = block, pattern.shape
    row, col = pattern.indices()
    corner = (row - row % height) * columns + (col - col % width)
    corners = corner[(row % height == 0) & (col % width == 0)]
    area = (rows - corners // columns).clamp_max(height) * (columns - corners % columns).clamp_max(width)
    if int(area.sum()) != pattern.nnz or (
        pattern.nnz
        and not corners[torch.searchsorted(corners, corner).clamp_max(len(corners) - 1)].equal(corner)
    ):
        raise ValueError(
            f"with block={block}, each {height}x{width} block must be full or empty; some are not"
        )
    return Pattern(pattern.crow, pattern.col, pattern.shape, block)
