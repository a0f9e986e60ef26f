"""Takes the pruned and the dense model through the data together, a layer at a time."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..runtime.memory import trim_heap
from .batches import Batch
from .passes import Pass, current_pass, intercepted, own_output
from .regression import NormMoments, features_of, observe, output_with
from .solver import Moments

if TYPE_CHECKING:
    from .one_shot import Calibration

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Lockstep:
    """Runs a pruned and a dense pass of every batch. All wait at each layer in turn, until it is fitted."""

    def __init__(
        self, calibration: "Calibration", layers: list[nn.Module], fit: Callable[[nn.Module, Moments], None]
    ) -> None:
        self.calibration, self.fit, self.result = calibration, fit, calibration.result
        self.stops = layers + [norm for norm in calibration.norms if calibration.calls[norm] == 1]
        self.pairs = [
            (
                batch,
                Pass(calibration.model, batch, calibration.scratch),
                Pass(calibration.model, batch, calibration.scratch),
            )
            for batch in calibration.batches
        ]
        self.pruned = {pruned for _, pruned, _ in self.pairs}
        self.seen: dict[nn.Module, Any] = {}
        self.weight_of = lru_cache(1)(lambda layer, fits=self.result.fits: fits[layer].weight())

    def run(self) -> None:
        # A layer that the first batch did not reach, such as an expert, follows the one defined before it.
        called = {layer: rank for rank, layer in enumerate(self.calibration.calls)}
        order, rank = {}, -1
        for place, module in enumerate(self.calibration.names):
            rank = called.get(module, rank)
            order[module] = rank, place

        with intercepted(self.stops, self._at), ExitStack() as stack:
            for _, *passes in self.pairs:
                for each in passes:
                    stack.enter_context(closing(each))
            while not all(map(self._is_done, self.stops)):
                self._advance()
                if not self.seen:
                    break
                layer = min(self.seen, key=order.__getitem__)
                if isinstance(layer, NORMS):
                    self.result.norms[layer] = self.seen.pop(layer).statistics()
                else:
                    self.fit(layer, self.seen.pop(layer))

    def _is_done(self, layer: nn.Module | None) -> bool:
        return layer is None or layer in self.result.fits or layer in self.result.norms

    def _at(self, layer: Any, x: Tensor) -> Tensor:
        running = current_pass()
        if not self._is_done(layer):
            running.wait(layer, x)
        if running not in self.pruned:
            return own_output(layer, x)
        if isinstance(layer, NORMS):
            return nn.functional.batch_norm(
                x, *self.result.norms[layer], layer.weight, layer.bias, eps=layer.eps
            )
        bias = self.result.fits[layer].bias
        return output_with(layer, x, self.weight_of(layer), layer.bias if bias is None else bias)

    def _advance(self) -> None:
        trim_heap()
        room = self.calibration.room
        for batch, pruned, dense in self.pairs:
            moving = [each for each in (pruned, dense) if not each.dead and self._is_done(each.layer)]
            for each in moving:
                each.advance()
            if pruned in moving and pruned.layer is not None:
                self._observe(
                    batch, pruned.layer, pruned.input, dense.input if dense.layer is pruned.layer else None
                )
            for each in pruned, dense:
                room -= each.activations.nbytes()
                if room < 0:
                    each.activations.spill()
                else:
                    each.activations.release()

    def _observe(self, batch: Batch, layer: nn.Module, x: Tensor, dense: Tensor | None) -> None:
        if layer not in self.seen:
            self.seen[layer] = (
                NormMoments(layer) if isinstance(layer, NORMS) else self.calibration.moments_for(layer)
            )
        if isinstance(layer, NORMS):
            self.seen[layer].add(x, x if dense is None else dense)
        else:
            source = dense if dense is not None and _correspond(layer, batch, x, dense) else x
            observe(self.seen[layer], layer, batch, x, own_output(layer, source))


def _correspond(layer: nn.Module, batch: Batch, pruned: Tensor, dense: Tensor) -> bool:
    """Whether the rows of two inputs are the same positions. A router may have picked others."""
    if pruned.shape != dense.shape:
        return False
    pruned, dense = (features_of(layer, batch, each) for each in (pruned, dense))
    pruned, dense = pruned[:512], dense[:512]
    return len(dense) < 2 or bool(
        torch.dist(pruned, dense) <= 0.9 * torch.dist(pruned, dense.roll(len(dense) // 2, 0))
    )
