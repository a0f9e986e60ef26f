"""Pruning from data: each layer is fitted from the pruned model's inputs to the dense model's outputs."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..runtime.memory import trim_heap
from ..surgery.calling import evaluating
from ..surgery.kinds import form_of
from ..surgery.layers import kept_weights, stored, weight_shape
from .allocation import allocate, damages, trial_densities
from .batches import Batch, Data, batches_of, device_of
from .lockstep import NORMS, Lockstep
from .outputs import named_outputs, relative_error, widened
from .passes import FastDense, Pass, current_pass, intercepted, own_output
from .progress import progress_bar
from .regression import Fit, grouped_weight, observe
from .sensitivity import sensitivities
from .solver import LeastSquares, Moments
from .spilling import Scratch
from .structures import Structure, project

_LARGEST_HEAD = 0.1  # as a share of the chosen weights
# Statistics that are gathered together, and activations that wait in memory, each as a share of the model.
_ROOM = 0.25
_LEAST_ROOM = 1 << 25  # bytes


@dataclass(frozen=True)
class Pruning:
    """What to put in a model: layers' `fits`, and batch norms' running means and variances.

    `starved` layers saw fewer rows of data than they have inputs.
    """

    fits: dict[nn.Module, Fit]
    norms: dict[nn.Module, tuple[Tensor, Tensor]]
    starved: list[nn.Module]

    def write(self, successors: Mapping[nn.Module, Any]) -> None:
        """Into the layers that have taken the fitted ones' places, and their masks."""
        for layer, fit in self.fits.items():
            weights = stored(successors[layer], "weight")
            if form_of(successors[layer]) == "sparse":
                weights.copy_(fit.values)
            else:
                weights[fit.mask.to_bool()] = fit.values
            if fit.bias is not None:
                successors[layer].bias.copy_(fit.bias)
        for norm, (mean, variance) in self.norms.items():
            norm.get_buffer("running_mean").copy_(mean)
            norm.get_buffer("running_var").copy_(variance)


def prune_from_data(
    model: nn.Module,
    densities: Mapping[nn.Module, float],
    data: Data,
    structure: Structure,
    pooled: bool,
    spare_head: bool,
) -> Pruning:
    """Fits these layers, and changes nothing. If `pooled` they have one density, which is shared out."""
    with evaluating(model), torch.inference_mode(False), torch.no_grad(), FastDense(), Scratch() as scratch:
        calibration = Calibration(model, list(densities), data, structure, scratch)
        head = calibration.head() if spare_head else []
        return calibration.prune(
            {layer: each for layer, each in densities.items() if layer not in head}, pooled
        )


class Calibration:
    """A model with its data, and what has been fitted so far."""

    def __init__(
        self, model: nn.Module, layers: list[nn.Module], data: Data, structure: Structure, scratch: Scratch
    ) -> None:
        self.model, self.layers, self.structure, self.scratch = model, layers, structure, scratch
        self.result = Pruning({}, {}, [])
        self.batches = list(batches_of(data, device_of(model)))
        self.names = {module: name for name, module in model.named_modules()}
        self.norms = [
            module
            for module in model.modules()
            if type(module) in NORMS and module.running_mean is not None and "forward" not in vars(module)
        ]
        self.calls: Counter[nn.Module] = Counter()  # in the order of the first batch

        def counted(layer: nn.Module, x: Tensor) -> Tensor:
            self.calls[layer] += 1
            return own_output(layer, x)

        with intercepted(self.layers + self.norms, counted):
            self.batches[0].through(model)
        self.room = max(_ROOM * sum(each.nbytes for each in model.parameters()), _LEAST_ROOM)
        self._holders = Counter(each for module in model.modules() for each in module.parameters(False))

    def head(self) -> list[nn.Module]:
        """The last layers to be called, as long as they are small and are no part of a repeated block."""
        roles = {layer: (re.sub(r"\d+", "", self.names[layer]), weight_shape(layer)) for layer in self.layers}
        repeats, room = Counter(roles.values()), _LARGEST_HEAD * sum(map(_size, self.layers))
        head = []
        for layer in filter(roles.__contains__, reversed(self.calls)):
            room -= _size(layer)
            if room < 0 or repeats[roles[layer]] > 1 or self.calls[layer] > 1:
                break
            head.append(layer)
        return head

    def prune(self, densities: Mapping[nn.Module, float], pooled: bool) -> Pruning:
        if not densities:
            return self.result
        self.sensitivity = sensitivities(self.model, densities, self.batches, self.scratch)
        if pooled:
            densities = self._allocated(list(densities), max(densities.values()))
        with progress_bar("pruning", len(densities)) as report:

            def fit(layer: nn.Module, moments: Moments) -> None:
                self.result.fits[layer] = self._fit(layer, moments, densities[layer])
                report(len(self.result.fits), self.names[layer])

            # A layer's later calls depend on its own fit, so a shared one goes by the dense model alone.
            in_step = self._interleaves()
            self._gather(
                [layer for layer in densities if self.calls[layer] > 1 or not in_step], self.batches, fit
            )
            if in_step:
                Lockstep(self, list(densities), fit).run()
            for layer in densities:
                if layer not in self.result.fits:  # the data never reach it
                    fit(layer, self.moments_for(layer))
        return self.result

    def moments_for(self, layer: Any) -> Moments:
        return Moments(grouped_weight(layer), centred=self._holders[layer.bias] == 1)

    def _fit(self, layer: Any, moments: Moments, density: float) -> Fit:
        dense = self._checked_weight(layer, moments)
        worth = self.sensitivity[layer].view(len(dense), -1, 1)
        worth = (worth / worth.mean()).sqrt()
        allowed = None if form_of(layer) == "dense" else kept_weights(layer).view_as(dense)

        def projection(weight: Tensor, done: float) -> Tensor:
            scores = weight * worth if allowed is None else weight * worth * allowed
            kept = density + (1 - done) * (1 - density)
            mask = project([scores.flatten(0, 1)], kept, self.structure)[0].view_as(weight)
            return mask if allowed is None else mask & allowed

        mask, weight = LeastSquares(moments, dense).solve(projection)
        bias = moments.bias_for(weight).to(layer.bias) if moments.centred and moments.rows else None
        if moments.rows < dense.shape[2]:
            self.result.starved.append(layer)
        values = weight[mask].to(stored(layer, "weight").dtype)
        return Fit(BitMask.from_bool(mask.reshape(weight_shape(layer))), values, bias)

    def _checked_weight(self, layer: nn.Module, moments: Moments) -> Tensor:
        trim_heap()  # the solver's matrices are too large for the gaps that activations leave
        weight = grouped_weight(layer)
        if not (moments.finish() and weight.isfinite().all()):
            raise ValueError(f"{self.names[layer]} has weights, or inputs from data, that are not finite")
        return weight

    def _allocated(self, layers: list[nn.Module], density: float) -> dict[nn.Module, float]:
        structure = self.structure
        densest = 0.5 if structure == "2:4" else 1.0
        if not 0 < density < densest:
            return dict.fromkeys(layers, density)
        trials, curves = trial_densities(density, structure), {}
        with progress_bar("measuring", len(layers)) as report:

            def measure(layer: nn.Module, moments: Moments) -> None:
                weight = self._checked_weight(layer, moments)
                curves[layer] = damages(moments, weight, self.sensitivity[layer], trials, structure)
                report(len(curves), self.names[layer])

            self._gather(layers, self.batches[:: 1 if len(self.batches) < 6 else 3], measure)
        return allocate(curves, {layer: _size(layer) for layer in layers}, trials, density, densest)

    def _gather(
        self, layers: list[nn.Module], batches: list[Batch], take: Callable[[nn.Module, Moments], None]
    ) -> None:
        """Hands over layers' moments in the dense model, from one plain pass for as many as fit in memory."""

        def observed(batch: Batch, layer: nn.Module, x: Tensor) -> Tensor:
            y = own_output(layer, x)
            observe(held[layer], layer, batch, x, y)
            return y

        waiting = layers[::-1]
        while waiting:
            held: dict[nn.Module, Moments] = {}
            while waiting and sum(each.nbytes for each in held.values()) < 2.5 * self.room:
                layer = waiting.pop()
                held[layer] = self.moments_for(layer)
            for batch in batches:
                with intercepted(held, partial(observed, batch)):
                    batch.through(self.model)
            for layer in list(held):
                take(layer, held.pop(layer))

    def _interleaves(self) -> bool:
        """Whether two passes can take turns. A model may keep one's tensors on itself, or draw noise."""

        def waiting(layer: nn.Module, x: Tensor) -> Tensor:
            current_pass().wait(layer, x)
            return own_output(layer, x)

        first, last = self.batches[0], self.batches[-1]
        wanted = list(named_outputs(first.through(self.model)).values())[:1]
        with intercepted(self.layers, waiting), ExitStack() as stack:
            passes = [
                stack.enter_context(closing(Pass(self.model, each, self.scratch))) for each in (first, last)
            ]
            try:
                while not passes[0].dead:
                    output = passes[0].advance()
                    if not (passes[0].dead or passes[1].dead):
                        passes[1].advance()
            except (RuntimeError, IndexError, AttributeError, TypeError):  # one met the other's tensors
                return False
        return all(
            got.shape == want.shape and not relative_error(widened(got), widened(want)) > 1e-4
            for got, want in zip(named_outputs(output).values(), wanted, strict=False)
        )


def _size(layer: nn.Module) -> int:
    return prod(weight_shape(layer))
