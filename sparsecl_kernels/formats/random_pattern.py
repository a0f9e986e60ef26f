"""Random patterns with equal rows, drawn without a dense matrix."""

import torch
from torch import Tensor

from .pattern import UNSTRUCTURED, Block, Pattern, checked_shape, index_dtypes, narrowed

_SCORES_AT_ONCE = 1 << 20


def random_pattern(
    shape: tuple[int, int], density: float, block: Block | None, device: torch.device
) -> Pattern:
    """`max(1, round(density * blocks across))` blocks in each row of blocks, from the CPU's generator.

    Which rows get the narrow block at the right edge is fixed, so that `nnz` follows from the arguments, as
    the meta device and distributed training need.
    """
    (rows, columns), (height, width) = checked_shape(shape), block or UNSTRUCTURED
    whole, edge = divmod(columns, width)
    down, across = -(-rows // height), whole + bool(edge)
    count = min(across, max(1, round(density * across)))
    # Of the first n rows of blocks, n * count // across have the narrow block.
    narrow = count if edge else 0

    if device.type == "meta":
        above_last, in_all = (n * narrow // max(across, 1) for n in (down - 1, down))
        narrow_rows = above_last * height + (in_all - above_last) * (rows - (down - 1) * height)
        nnz = rows * count * width - narrow_rows * (width - edge)
        crow_dtype, col_dtype = index_dtypes(nnz, columns)
        crow = torch.empty(rows + 1, dtype=crow_dtype, device=device)
        return Pattern(crow, torch.empty(nnz, dtype=col_dtype, device=device), shape, block)

    with torch.device("cpu"):
        has_edge = (torch.arange(down + 1) * narrow // max(across, 1)).diff().bool()
        blocks = torch.full((down, count), whole, dtype=torch.int32)
        blocks[~has_edge] = _distinct(int((~has_edge).sum()), count, whole)
        if has_edge.any():
            blocks[has_edge, :-1] = _distinct(int(has_edge.sum()), count - 1, whole)
        col = (blocks[..., None] * width + torch.arange(min(width, columns), dtype=torch.int32)).flatten(1)
        col = col[torch.arange(rows) // height]
        inside = col < columns
        crow = torch.cat([torch.zeros(1, dtype=torch.int64), inside.sum(1).cumsum(0)])
        return narrowed(crow, col[inside] if edge else col.flatten(), shape, block).to(device)


def _distinct(rows: int, count: int, choices: int) -> Tensor:
    """int32 `(rows, count)`: in each row, a uniform subset of `range(choices)`, ascending."""
    if not rows * count:
        return torch.empty(rows, count, dtype=torch.int32)
    if 8 * count > choices:
        step = max(1, _SCORES_AT_ONCE // choices)
        scores = (
            torch.rand(min(step, rows - row), choices, dtype=torch.float32) for row in range(0, rows, step)
        )
        return torch.cat([each.topk(count, sorted=False).indices.int().sort().values for each in scores])

    # Repeats are rare, so they are drawn again until none is left.
    drawn = torch.randint(choices, (rows, count), dtype=torch.int32)
    unsettled = torch.arange(rows)
    while len(unsettled):
        ordered = drawn[unsettled].sort().values
        repeats = ordered[:, 1:] == ordered[:, :-1]
        ordered[:, 1:][repeats] = torch.randint(choices, (int(repeats.sum()),), dtype=torch.int32)
        drawn[unsettled] = ordered
        unsettled = unsettled[repeats.any(1)]
    return drawn
