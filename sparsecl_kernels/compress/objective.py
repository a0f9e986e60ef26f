"""What distillation minimises: the distance of a model's outputs and hidden states from its teacher's."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dense.libraries import bfloat16_is_fast
from ..surgery.kinds import form_of
from .batches import Batch, device_of
from .outputs import (
    TEMPERATURE,
    are_logits,
    divergence,
    named_outputs,
    paired_outputs,
    real_rows,
    relative_error,
)
from .passes import FastDense

_HIDDEN_WEIGHT = 4


class Objective:
    """Logits' divergence, plus the relative squared error of outputs and blocks (Kurtic et al., 2023)."""

    def __init__(self, model: nn.Module, teacher: nn.Module) -> None:
        self.model, self.teacher = model, teacher
        theirs = dict(teacher.named_modules())
        self.blocks = [name for name in _blocks(model) if name in theirs]

    def __call__(self, given: object) -> Tensor:
        batch = Batch.of(given, device_of(self.model))
        # The teacher's rounding errors are far below the model's own, so it may as well be quick.
        quick = device_of(self.teacher).type == "cpu" and bfloat16_is_fast()
        with torch.no_grad(), FastDense(), torch.autocast("cpu", enabled=quick):
            wanted, wanted_states = self._run(self.teacher, batch.to(device_of(self.teacher)))
        got, states = self._run(self.model, batch)
        outputs = paired_outputs(batch, got, wanted)
        losses = [relative_error(ours, theirs) for _, ours, theirs in outputs]
        losses += [
            TEMPERATURE**2 * divergence(ours, theirs)
            for name, ours, theirs in outputs
            if are_logits(name, ours)
        ]
        errors = [
            relative_error(real_rows(batch, ours), real_rows(batch, theirs.to(ours.device)))
            for name in self.blocks
            for ours, theirs in zip(states[name], wanted_states[name], strict=False)
            if ours.shape == theirs.shape
        ]
        return torch.stack(losses).sum() + _HIDDEN_WEIGHT * sum(errors) / max(len(errors), 1)

    def _run(self, model: nn.Module, batch: Batch) -> tuple[Any, dict[str, list[Tensor]]]:
        states: dict[str, list[Tensor]] = {name: [] for name in self.blocks}
        with ExitStack() as hooks:
            for name, kept in states.items():
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_keep, kept)))
            return batch.through(model), states


def _keep(kept: list[Tensor], block: nn.Module, args: object, output: object) -> None:
    """A copy, since an activation that follows may work in place."""
    kept += [state.clone() for state in named_outputs(output).values()][:1]


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The members of the outermost lists of modules, if they hold a linear or convolutional layer."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList):
            if any(map(form_of, child.modules())):
                yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.")
