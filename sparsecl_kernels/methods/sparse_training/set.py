"""Sparse evolutionary training (Mocanu et al., 2018)."""

from ...ops.regrowth import random_absent
from .rewiring import Rewiring, rewire


class SET(Rewiring):
    """Trains a sparse model, and moves its smallest weights to random places (Mocanu et al., 2018).

    It takes the arguments of `RigL`, follows the same schedule, and needs no gradient.

    >>> sk.methods.SET(sk.nn.SparseLinear(20, 10, density=0.2), steps=100, every=1).step()
    True
    """

    def _rewire_all(self, share: float) -> None:
        for layer in self._layers().values():
            rewire(layer, share, lambda _, kept, count: random_absent(kept, count))
