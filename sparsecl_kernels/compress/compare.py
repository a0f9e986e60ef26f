"""How far a model's outputs are from another's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..runtime.checks import check_module
from ..surgery.calling import evaluating
from .batches import Data, batches_of, device_of
from .outputs import paired_outputs


@dataclass(frozen=True, repr=False)
class Comparison:
    """A row is one position of the first output: an example, a token or a pixel.

    `relative_error` is the norm of the difference over the reference's norm, `cosine` the mean similarity of
    two rows, and `agreement` the share of rows whose largest entry is in the same place.
    """

    rows: int
    relative_error: float
    cosine: float
    agreement: float

    def __repr__(self) -> str:
        return (
            f"top-1 agreement {self.agreement:.1%}, relative error {self.relative_error:.3g}, "
            f"cosine {self.cosine:.4f}, over {self.rows:,} rows"
        )


def compare(model: nn.Module, reference: nn.Module, data: Data) -> Comparison:
    """Measures how far the first floating-point output of `model` is from that of `reference`.

    `data` is an iterable of batches, as for `sparsify_`. Both models run in evaluation mode, each on its own
    device, and are left unchanged.

    Each example, token or pixel of the output counts as a row, and padding is left out. The result can be
    printed. It has the number of `rows`, the `relative_error` in norm, the rows' mean `cosine` similarity,
    and `agreement`, the share of rows that have the same argmax in both models.

    >>> import copy
    >>> dense = nn.Sequential(nn.Linear(64, 10))
    >>> pruned = sk.sparsify_(copy.deepcopy(dense), 0.5)
    >>> sk.compare(pruned, dense, [torch.randn(32, 64)]).cosine > 0.8
    True
    """
    check_module("model", model)
    check_module("reference", reference)
    totals = torch.zeros(5, dtype=torch.float64)
    with evaluating(model), evaluating(reference), torch.no_grad():
        for batch in batches_of(data, device_of(model)):
            outputs = batch.through(model), batch.to(device_of(reference)).through(reference)
            _, got, wanted = paired_outputs(batch, *outputs)[0]
            totals += _sums(got, wanted)
    rows, error, size, cosines, agreeing = totals.tolist()
    if not rows:
        raise ValueError("data must hold a position that is not padding; got none")
    relative = math.sqrt(error / size) if size else error and math.inf
    return Comparison(int(rows), relative, cosines / rows, agreeing / rows)


def _sums(got: Tensor, wanted: Tensor) -> Tensor:
    # A lone output has no largest entry, but as a logit it has a sign.
    same = (got > 0) == (wanted > 0) if got.shape[1] == 1 else got.argmax(1) == wanted.argmax(1)
    terms = (
        torch.ones_like(same),
        (got - wanted).square().sum(1),
        wanted.square().sum(1),
        torch.cosine_similarity(got, wanted, eps=1e-30),
        same.flatten() & ~got.isnan().any(1),
    )
    return torch.stack([each.cpu().double().sum() for each in terms])
