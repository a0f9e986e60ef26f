"""Fast training of a classifier's supermasks."""

import math
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...nn.supermask import SupermaskLinear
from ...ops.supermask.perceptron import Perceptron
from ...runtime.backend import backend_module
from ...runtime.checks import check_integer, check_module, check_real, checked_positive
from ..batches import Batch
from .supsup import SupSup

STEPS = 400
_QUICK_RATE, _GENTLE_RATE = 2e-3, 5e-4


def usual_rate(mode: str) -> float:
    """The peak learning rate for masks that are to be found by this mode of inference.

    Masks that were trained at the quick rate are more accurate, but their superposition no longer points to
    the right one, so the modes that take its gradient need the gentle rate.
    """
    return _QUICK_RATE if mode in ("auto", "exact") else _GENTLE_RATE


def warm_then_fall(steps: int = STEPS, peak: float = _QUICK_RATE) -> list[float]:
    """Learning rates that rise to `peak` over the first 15% of the steps, and fall to 0 over the last 30%.

    RMSprop's first steps are ten times their later size. At a high rate they silence units for good, which
    costs accuracy. For the "one-shot", "binary" and "gamma" modes of inference, keep `peak` to 5e-4 or less.
    """
    steps, peak = check_integer("steps", steps, 1), checked_positive("the peak learning rate", peak)
    return [peak * min((step + 1) / steps / 0.15, 1, (1 - step / steps) / 0.3) for step in range(steps)]


class ScoreTrainer:
    """RMSprop on the cross-entropy of `model`, or of a `SupSup`'s open task. Make a new one for each task.

    A float32 `torch.nn.Sequential` on the CPU, of thresholded `SupermaskLinear` layers with ReLUs between and
    perhaps a `Flatten` first, trains on one fused kernel. Any other model takes the same steps by autograd.
    """

    def __init__(self, model: nn.Module, *, smoothing: float = 0.99, eps: float = 1e-8) -> None:
        check_module("model", model)
        if not (0 <= check_real("smoothing", smoothing) < 1 and check_real("eps", eps) > 0):
            raise ValueError(f"smoothing must be in [0, 1) and eps positive; got {smoothing} and {eps}")
        if isinstance(model, SupSup) and not model.task_is_open:
            raise ValueError("no task is open; call begin_task before making the trainer")
        self.model = model.model if isinstance(model, SupSup) else model
        self._peak = usual_rate(model.mode) if isinstance(model, SupSup) else _QUICK_RATE
        self.smoothing, self.eps = smoothing, eps
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self.squares = [torch.zeros_like(each) for each in self.parameters]

    def fit(
        self, batches: Iterable[Batch], rates: Iterable[float] | None = None, *, limit: float = math.inf
    ) -> Tensor:
        """Takes a step for each rate, on the next `(x, labels)`, until either runs out. Returns the losses.

        The default rates are `warm_then_fall`'s, at a peak that suits a `SupSup`'s mode of inference.

        It also stops at a batch whose loss is above `limit`, and takes no step on that one. The model is up
        to date when this returns, and not before.
        """
        rates = warm_then_fall(peak=self._peak) if rates is None else rates
        steps = zip(rates, batches, strict=False)  # rates first, so that no batch is drawn in vain
        layers = _perceptron_layers(self.model)
        return self._fit_fused(layers, steps, limit) if layers else self._fit_by_autograd(steps, limit)

    def _fit_fused(
        self, layers: list[SupermaskLinear], steps: Iterable[tuple[float, Batch]], limit: float
    ) -> Tensor:
        scores, losses = [layer.scores for layer in layers], []
        thresholds = [layer.threshold or 0 for layer in layers]
        network = Perceptron(scores, self.squares, [layer.weight_orig for layer in layers], thresholds)
        flatten = layers[0] is not next(self.model.children())
        try:
            for rate, (x, labels) in steps:
                x = x.flatten(1) if flatten else x
                losses.append(network.step(x, labels, rate, self.smoothing, self.eps, limit))
                if losses[-1] > limit:
                    break
        finally:
            network.copy_to(scores, self.squares)
        return torch.tensor(losses)

    @torch.enable_grad()
    def _fit_by_autograd(self, steps: Iterable[tuple[float, Batch]], limit: float) -> Tensor:
        optimizer = torch.optim.RMSprop(self.parameters, alpha=self.smoothing, eps=self.eps)
        for parameter, square in zip(self.parameters, self.squares, strict=True):
            optimizer.state[parameter] = {"step": torch.zeros(()), "square_avg": square}
        losses = []
        for rate, (x, labels) in steps:
            loss = cross_entropy(self.model(x), labels)
            losses.append(loss.detach())
            if limit < math.inf and loss > limit:
                break
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            torch.clear_autocast_cache()  # under the caller's autocast, it holds a dense head's old weights
        return torch.stack(losses) if losses else torch.empty(0)


def _perceptron_layers(model: nn.Module) -> list[SupermaskLinear]:
    """The model's layers if the fused kernel computes just what it does; else none."""
    if type(model) is not nn.Sequential or torch.is_autocast_enabled("cpu"):
        return []
    hooks = [
        value for each in model.modules() for name, value in vars(each).items() if name.endswith("hooks")
    ]
    modules = list(model)
    if modules and type(modules[0]) is nn.Flatten and (modules[0].start_dim, modules[0].end_dim) == (1, -1):
        del modules[0]
    layers = [layer for layer in modules[::2] if type(layer) is SupermaskLinear and _fits_kernel(layer)]
    alternating = len(modules) == 2 * len(layers) - 1 and all(type(each) is nn.ReLU for each in modules[1::2])
    chained = all(a.out_features == b.in_features for a, b in pairwise(layers))
    return layers if alternating and chained and len(set(layers)) == len(layers) and not any(hooks) else []


def _fits_kernel(layer: SupermaskLinear) -> bool:
    scores = layer.scores
    if layer.frozen or layer.density is not None or layer.bias is not None or scores._backward_hooks:
        return False
    trained = scores.requires_grad and scores.numel() > 0
    return trained and scores.dtype is torch.float32 and backend_module(scores) == "cpu"
