"""Calls a model as one of its finished tasks, or as several at once."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...nn.patterned import PatternedLayer, Structure
from ...nn.supermask import SupermaskLayer, SupermaskLinear
from ...ops.multitask.vectorised import PickedMask
from ...surgery.calling import call_with
from ...surgery.layers import converted
from ...surgery.swap import replace
from ..samples import Samples, by_task, taken_apart
from .task_bank import TaskBank

# With this many samples of each task, a call of the model for each costs little more than one call for all.
_ENOUGH_FOR_A_CALL = 32
_MOST_GATHERED = 1 << 22  # elements of the tasks' other tensors, of which each sample gets a copy


class TaskModel(NamedTuple):
    """A model and its supermask layers, by the names of their masks. Use it while `evaluating`.

    `patterned` are its other layers whose pattern is kept by task, such as a sparse head, by their prefixes.
    """

    model: nn.Module
    layers: Mapping[str, SupermaskLayer]
    patterned: Mapping[str, PatternedLayer]

    @property
    def is_linear(self) -> bool:
        """Whether every layer can take many masks at once, under `torch.vmap`."""
        return not self.patterned and all(
            isinstance(layer, SupermaskLinear) for layer in self.layers.values()
        )

    def call(self, task: Mapping[str, Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Under a task's masks, and with its other tensors in place of the model's own."""
        others, structures = dict(task), {}
        try:
            for prefix, layer in self.patterned.items():
                layer._check()
                structures[layer] = layer._structure
                layer._structure = {name: others.pop(prefix + name) for name in layer._structure}
            for name, masked in self.layers.items():
                masked._lend(others.pop(name))
            return call_with(self.model, others, *inputs, **named)
        finally:
            for masked in self.layers.values():
                masked._lend(None)
            for layer, structure in structures.items():
                layer._structure = structure

    def call_each(self, bank: TaskBank, tasks: Tensor, x: Samples) -> Any:
        """Each sample under its own task, which must be in the bank."""
        distinct, stacked = len(tasks.unique()), bank.stacked()
        gathered = len(x) * sum(stacked[name][0].numel() for name in bank.names)
        mixed = distinct > 1 and len(x) < _ENOUGH_FOR_A_CALL * distinct
        if mixed and self.is_linear and gathered <= _MOST_GATHERED:
            # vmap refuses some models, such as those that branch on values. Real faults recur in the loop.
            with suppress(RuntimeError):
                return self._call_at_once(stacked, tasks, x)
        return by_task(lambda task, part: self.call(bank.task(task), *part.arguments()), tasks, x)

    def _call_at_once(self, stacked: Mapping[str, Tensor], tasks: Tensor, x: Samples) -> Any:
        """vmap tells each layer where the samples lie in its input, however the model has reshaped them."""
        rebuilds = []

        def one_sample(task: Tensor, others: dict[str, Tensor], tensors: list[Tensor]) -> list[Tensor]:
            masks = {name: PickedMask(stacked[name], task) for name in self.layers}
            outputs, rebuilt = taken_apart(self.call(masks | others, *x.holding(tensors).arguments()), 1)
            rebuilds.append(rebuilt)
            return outputs

        others = {name: each[tasks] for name, each in stacked.items() if name not in self.layers}
        with warnings.catch_warnings():  # vmap loops over attention's samples, and would say so at every call
            warnings.filterwarnings("ignore", "There is a performance drop")
            outputs = torch.vmap(one_sample)(tasks, others, [each[:, None] for each in x.tensors])
        return rebuilds[0]([each.squeeze(1) for each in outputs])

    def export(self, task: Mapping[str, Tensor]) -> nn.Module:
        """A copy with dense layers, which shares nothing with the model."""
        copies: dict[int, Any] = {}  # by the id of what each stands for, as `deepcopy` keeps them
        for name, layer in self.layers.items():
            layer._lend(task[name])
            try:
                copies[id(layer)] = dense = converted(layer, "dense")
            finally:
                layer._lend(None)
            vars(dense).update(deepcopy({key: each for key, each in vars(dense).items() if "hook" in key}))
        for name, own in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name in task:
                value = task[name].clone()
                copies[id(own)] = (
                    nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value
                )
        plain = deepcopy(self.model, copies)
        for prefix, each in self.patterned.items():
            copies[id(each)]._bind(each._checked_structure(structure_of(each, prefix, task)))
        replace(plain, {})  # undoes what the parents of swapped layers were given
        return plain


def structure_of(layer: PatternedLayer, prefix: str, task: Mapping[str, Tensor]) -> Structure:
    return {name: task[prefix + name] for name in layer._structure}
