"""Sparse least squares for one layer: which weights to keep, and their values.

It is ADMM with gradual pruning (Boža, 2024) and a rising penalty, finished by conjugate gradients on the
support that it found (Meng et al., 2024). Tensors lead with a convolution's groups, which is 1 for the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.dense.libraries import library_linear

Projection = Callable[[Tensor, float], Tensor]

# ADMM's penalty, and for how many rounds it holds. A low one lets the mask move and a high one settles it.
_PENALTIES = ((0.25, 18), (1.0, 8))
_PRUNING_ROUNDS = 15
_REFINING_ROUNDS = 4
_LEAST_RIDGE = 0.01
_RIDGE_A_SQUARE_SAMPLE = 0.4  # added where there are as many rows of data as inputs
_GRAM_STRIP = 384
_ROWS_A_PIECE = 768


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, on the fastest library."""
    with torch.autocast(left.device.type, enabled=False):
        return (
            left @ right.mT if len(left) > 1 else library_linear(left[0], right[0].contiguous(), None)[None]
        )


class Moments:
    """Sums over rows of data, from which a layer's squared error follows for any weight.

    With `centred` they are taken about the means, which the layer's bias will then fit.
    """

    def __init__(self, weight: Tensor, centred: bool) -> None:
        groups, outputs, inputs = weight.shape
        self.centred, self.rows = centred, 0
        self.gram = weight.new_zeros(groups, inputs, inputs)  # its lower triangle
        self.cross = torch.zeros_like(weight)
        self.input_mean = weight.new_zeros(groups, inputs, 1)
        self.target_mean = weight.new_zeros(groups, outputs, 1)
        # Rows are summed in pieces of one size, since oneDNN compiles and keeps a kernel for each.
        self._pieces = [weight.new_empty(groups, size, _ROWS_A_PIECE) for size in (inputs, outputs)]
        self._filled = 0

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.gram, self.cross, *self._pieces))

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Takes `(groups, inputs, rows)` and `(groups, outputs, rows)`."""
        start = 0
        while taken := min(inputs.shape[2] - start, _ROWS_A_PIECE - self._filled):
            for piece, columns in zip(self._pieces, (inputs, targets), strict=True):
                piece.narrow(2, self._filled, taken).copy_(columns.narrow(2, start, taken))
            start, self._filled = start + taken, self._filled + taken
            if self._filled == _ROWS_A_PIECE:
                self._sum_piece()

    def finish(self) -> bool:
        """To be called after the last rows. Returns whether they were all finite."""
        if self._filled:
            self._sum_piece()
        self._pieces.clear()
        return bool(self.gram.diagonal(0, 1, 2).isfinite().all() and self.cross.isfinite().all())

    def bias_for(self, weight: Tensor) -> Tensor:
        return (self.target_mean - product(weight, self.input_mean.mT)).flatten()

    def _sum_piece(self) -> None:
        for piece, mean in zip(self._pieces, (self.input_mean, self.target_mean), strict=True):
            piece[..., self._filled :] = 0
            if self.centred:
                _centre_(piece[..., : self._filled], mean, self.rows)
        self.rows, self._filled = self.rows + self._filled, 0
        inputs, targets = self._pieces
        self.cross += product(targets, inputs)
        for start in range(0, inputs.shape[1], _GRAM_STRIP):
            stop = start + _GRAM_STRIP
            self.gram[:, start:stop, :stop] += product(inputs[:, start:stop], inputs[:, :stop])


def _centre_(columns: Tensor, mean: Tensor, seen: int) -> None:
    """Moves the running `mean`, and shifts the columns so that their products update centred sums exactly.

    That is Chan's update, with its correction for the moved mean folded into the columns. Subtracting the
    means from raw sums afterwards would cancel most of float32's digits in a channel with a large offset.
    """
    own = columns.mean(2, keepdim=True)
    step, total = own - mean, seen + columns.shape[2]
    mean += step * (columns.shape[2] / total)
    columns -= own - step * (seen / total) ** 0.5


class LeastSquares:
    """The error of a weight on some `Moments`, which this uses up, in units where each input has norm 1.

    A ridge pulls towards the `dense` weight. It decides whatever the data leave open, so dead inputs,
    repeated inputs and too few rows need no case of their own.
    """

    def __init__(self, moments: Moments, dense: Tensor) -> None:
        gram = moments.gram.tril_()
        gram += gram.tril(-1).mT
        energy = gram.diagonal(0, 1, 2)
        floor = 1e-3 * energy.flatten().nanquantile(0.75) + 1e-8 * energy.max()
        self.norms = (energy + (floor if floor > 0 else 1)).sqrt()[:, None]
        self.gram = gram.div_(self.norms).div_(self.norms.mT)
        ridge = _LEAST_RIDGE + _RIDGE_A_SQUARE_SAMPLE * min(gram.shape[1] / max(moments.rows, 1), 10)
        ridges = (1 + ridge - self.gram.diagonal(0, 1, 2))[:, None]
        self.gram.diagonal(0, 1, 2).fill_(1 + ridge)
        self.dense = dense * self.norms
        self.cross = moments.cross.div_(self.norms).addcmul_(self.dense, ridges)

    def solve(self, project: Projection) -> tuple[Tensor, Tensor]:
        """The mask and the weight. `project(weight, done)` masks a weight when so much of pruning is done."""
        weight, dual, previous, step = self.dense, torch.zeros_like(self.dense), 1.0, 0
        for penalty, rounds in _PENALTIES:
            inverse = self._inverse(penalty)
            dual *= previous / penalty
            for _ in range(rounds):
                step += 1
                dual += weight
                sparse = dual * project(dual, 1 - max(0, 1 - step / _PRUNING_ROUNDS) ** 3)
                dual -= sparse
                weight = product(sparse.sub_(dual).mul_(penalty).add_(self.cross), inverse)
            previous = penalty
            del inverse
        weight += dual
        mask = project(weight, 1.0)
        return mask, self._refined(weight.mul_(mask), mask).div_(self.norms)

    def errors(self, weight: Tensor) -> Tensor:
        """The squared distance of each output from the dense weight's, `(groups, outputs)`."""
        change = weight * self.norms - self.dense
        return (product(change, self.gram) * change).sum(2)

    def _inverse(self, penalty: float) -> Tensor:
        # LAPACK works in place on columns, and the matrix is symmetric. So this needs one copy, not three.
        matrix = self.gram.clone().mT
        matrix.diagonal(0, 1, 2).add_(penalty)
        return torch.cholesky_inverse(torch.linalg.cholesky(matrix, out=matrix), out=matrix).mT

    def _refined(self, weight: Tensor, mask: Tensor) -> Tensor:
        """Conjugate gradients on the kept weights, for all outputs at once."""
        tiny = torch.finfo(weight.dtype).tiny
        residual = (self.cross - product(weight, self.gram)).mul_(mask)
        direction, size = residual.clone(), residual.square().sum(2, keepdim=True)
        for _ in range(_REFINING_ROUNDS):
            image = product(direction, self.gram).mul_(mask)
            length = size / (direction * image).sum(2, keepdim=True).clamp_min(tiny)
            weight.addcmul_(direction, length)
            residual.addcmul_(image, -length)
            size, before = residual.square().sum(2, keepdim=True), size
            direction.mul_(size / before.clamp_min(tiny)).add_(residual)
        return weight
