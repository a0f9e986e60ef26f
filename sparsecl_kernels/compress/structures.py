"""The patterns that pruning can leave: unstructured, blocks or 2:4."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats.pattern import checked_block
from ..ops.selection import topk_mask

Structure = tuple[int, int] | str | None


def checked_structure(structure: object, densest: float) -> Structure:
    if structure == "2:4":
        if densest > 0.5:
            raise ValueError(f'density must be at most 0.5 with structure="2:4"; got {densest}')
        return "2:4"
    if structure is not None and not (
        isinstance(structure, tuple | list)
        and len(structure) == 2
        and all(isinstance(side, int) and side > 0 for side in structure)
    ):
        raise ValueError(f'structure must be None, "2:4" or the shape of a block; got {structure!r}')
    return checked_block(structure)


def project(weights: Sequence[Tensor], density: float, structure: Structure) -> list[Tensor]:
    """The bool masks that keep most of the squares of some matrices, at one density over them all.

    Blocks are cut off at the edges, and the density counts them. Above a density of 0.5, which a gradual
    schedule passes through, 2:4 keeps the two largest of each four and then the largest of the rest.
    """
    if isinstance(structure, tuple):
        blocks = _largest([_block_energies(weight, *structure) for weight in weights], density)
        return [_spread(kept, *structure, weight) for kept, weight in zip(blocks, weights, strict=True)]
    if structure is None:
        return _largest(weights, density)
    pairs = [(weight.abs(), _two_of_four(weight)) for weight in weights]
    if density > 0.5:
        scores = [size.masked_fill_(chosen, torch.inf) for size, chosen in pairs]
    else:
        scores = [size.masked_fill_(~chosen, -1) for size, chosen in pairs]
    return _largest(scores, density, magnitude=False)


def is_whole(mask: Tensor, block: tuple[int, int]) -> bool:
    """Whether a matrix's mask keeps all of every block that it touches."""
    return _spread(_block_energies(mask, *block) > 0, *block, mask).equal(mask)


def _largest(scores: Sequence[Tensor], density: float, magnitude: bool = True) -> list[Tensor]:
    count = round(density * sum(each.numel() for each in scores))
    return [mask.to_bool() for mask in topk_mask(list(scores), count, magnitude=magnitude)]


def _tiled(matrix: Tensor, height: int, width: int) -> Tensor:
    """`(rows / height, height, columns / width, width)`, padded with zeros."""
    rows, columns = matrix.shape
    return (
        pad(matrix, (0, -columns % width, 0, -rows % height))
        .unflatten(1, (-1, width))
        .unflatten(0, (-1, height))
    )


def _block_energies(weight: Tensor, height: int, width: int) -> Tensor:
    return _tiled(weight.float().square(), height, width).sum((1, 3))


def _spread(blocks: Tensor, height: int, width: int, like: Tensor) -> Tensor:
    return blocks.repeat_interleave(height, 0)[: like.shape[0]].repeat_interleave(width, 1)[
        :, : like.shape[1]
    ]


def _two_of_four(weight: Tensor) -> Tensor:
    """Six comparisons rank a group, many times sooner than `topk`. Among equals the first wins."""
    sizes = _tiled(weight.abs().nan_to_num_(torch.inf), 1, 4)[:, 0].movedim(2, 0).contiguous()
    beaten = torch.zeros_like(sizes, dtype=torch.uint8)
    for later in range(4):
        for earlier in range(later):
            wins = sizes[later] > sizes[earlier]
            beaten[earlier] += wins
            beaten[later] += ~wins
    return (beaten < 2).movedim(0, 2).flatten(1)[:, : weight.shape[1]]
