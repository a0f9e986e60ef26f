"""RigL (Evci et al., 2020)."""

from ...interop.wrappers import process_groups
from .gradients import DenseGradient
from .rewiring import Rewiring, rewire


class RigL(Rewiring):
    """Trains a sparse model, and moves its smallest weights to the largest gradients (Evci et al., 2020).

    Call `step()` after each step of the optimiser. At every `every`-th call before call `steps`, each sparse
    layer that trains drops a share of its weights and grows as many, which start at zero. The share falls
    from `fraction` to 0 along a cosine. Make `steps` about three quarters of the run.

    The gradient is summed over the backward passes since the call before, and over DDP's ranks.

    >>> model = sk.methods.erk_(nn.Sequential(nn.Linear(20, 10)), density=0.2)
    >>> rigl = sk.methods.RigL(model, steps=100, every=1)
    >>> model(torch.randn(4, 20)).square().sum().backward()
    >>> rigl.step(), model[0].density
    (True, 0.2)
    """

    _gradients: tuple[DenseGradient, ...] = ()

    def _move_to(self, step: int) -> None:
        super()._move_to(step)
        for gradient in self._gradients:
            gradient.close()
        layers = self._layers() if self._is_due(step + 1) else {}
        self._gradients = tuple(DenseGradient(name, layer) for name, layer in layers.items())

    def _rewire_all(self, share: float) -> None:
        for gradient in self._gradients:
            gradient.check_recorded()
        for gradient in self._gradients:
            if (group := process_groups.get(gradient.layer)) is not None:
                gradient.sum_over(group)
            # A layer that was not used has no gradient, and a loss scaler's overflow leaves a useless one.
            if gradient.is_finite():
                rewire(gradient.layer, share, gradient.largest_absent)
