"""The top-k encoder's forward for every back end: a dense product and a selection, some rows at a time."""

import torch
from torch import Tensor

from ..products import as_matrix, dense_product
from ..selection import select_winners

# The most that one chunk's pre-activations take. A GPU needs thousands of rows to fill it.
_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 16 << 20, 256 << 20


def chunk_rows(like: Tensor, width: int) -> int:
    """How many dense rows of `width` to hold at a time."""
    budget = _CPU_CHUNK_BYTES if like.is_cpu else _GPU_CHUNK_BYTES
    return max(budget // max(width * like.element_size(), 1), 1)


def joined(parts: list[Tensor], like: Tensor) -> Tensor:
    """The chunks' results as one, with the leading dimensions of `like`."""
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole if like.dim() == 2 else whole.view(*like.shape[:-1], whole.shape[-1])


def topk_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, dead: Tensor | None, dead_k: int
) -> tuple[Tensor, Tensor]:
    """Each row's `k` winners and, after them, its `dead_k` winners with all but the `dead` units at -inf."""
    values, indices = [], []
    for rows in as_matrix(x).split(chunk_rows(x, weight.shape[0])):
        scores = dense_product(rows, weight, bias, False)
        chosen = [select_winners(scores, k, relu=relu)]
        if dead is not None:
            chosen.append(select_winners(scores.masked_fill_(~dead, -torch.inf), dead_k, relu=relu))
        values.append(torch.cat([each.values for each in chosen], 1))
        indices.append(torch.cat([each.indices for each in chosen], 1))
        del scores
    return joined(values, x), joined(indices, x)
