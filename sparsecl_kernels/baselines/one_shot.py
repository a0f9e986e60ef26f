"""The two usual ways to prune a language model from data, with their authors' settings.

Both take a weight, `(out, in)`, and the layer's inputs as sums over the data. They return the pruned weight.
"""

import torch
from torch import Tensor

_SLAB = 128
_DAMPING = 0.01


def wanda(weight: Tensor, squares: Tensor, density: float, two_of_four: bool = False) -> Tensor:
    """Sun et al. (2024). Each row keeps its largest `|weight| * input norm`; `squares` is `(in,)`."""
    scores = weight.abs() * squares.sqrt()
    groups = scores.reshape(-1, 4) if two_of_four else scores
    return weight * _largest(groups, round(density * groups.shape[1])).view_as(weight)


def sparsegpt(weight: Tensor, gram: Tensor, density: float, two_of_four: bool = False) -> Tensor:
    """Frantar and Alistarh (2023). Prunes column by column, and mends each error in the columns to come."""
    columns, gram = weight.T.clone(memory_format=torch.contiguous_format), gram.clone()
    dead = gram.diagonal() == 0
    columns[dead], gram.diagonal()[dead] = 0, 1
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean())
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True)
    for start in range(0, len(columns), _SLAB):
        here, later = slice(start, start + _SLAB), slice(start + _SLAB, None)
        slab, own = columns[here], factor[here, here]
        pivots, errors = own.diagonal()[:, None], torch.zeros_like(slab)
        kept = _largest((slab / pivots).square().view(1, -1), round(density * slab.numel())).view_as(slab)
        for at in range(len(slab)):
            if two_of_four and at % 4 == 0:
                kept[at : at + 4] = _largest((slab[at : at + 4] / pivots[at : at + 4]).square().T, 2).T
            errors[at] = slab[at] * ~kept[at] / pivots[at]
            slab[at] *= kept[at]
            slab[at + 1 :].addr_(own[at, at + 1 :], errors[at], alpha=-1)
        columns[later] -= factor[here, later].T @ errors
    return columns.T


def _largest(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(
        1, scores.topk(count, sorted=False).indices, True
    )
