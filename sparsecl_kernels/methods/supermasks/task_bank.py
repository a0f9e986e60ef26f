"""What a model keeps for each finished task: a mask a supermask layer, and its other trained tensors."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.mask_stack import MaskStack
from ...ops.fingerprint import fingerprint_of
from ...ops.supermask import superpose
from ...runtime.precision import sparing

Tensors = dict[str, Tensor]


class TaskBank:
    """Tensors are named as in the model's state dict; a layer's mask goes by its `mask_words`."""

    def __init__(self, masks: dict[str, MaskStack], others: Mapping[str, Tensor]) -> None:
        """`others` are stacked by task, as the masks are."""
        self.masks = masks
        self._others = {name: list(stacked.unbind()) for name, stacked in others.items()}
        self._stacked: Tensors = dict(others)
        self._mask_totals: dict[str, tuple[int, Tensor]] = {}

    def __len__(self) -> int:
        return len(next(iter(self.masks.values())))

    def __contains__(self, name: str) -> bool:
        return name in self._others

    @property
    def names(self) -> list[str]:
        """Of the tensors that are not masks."""
        return list(self._others)

    def share(self, name: str, value: Tensor) -> None:
        """Starts to keep a tensor by task that all tasks so far have had in common."""
        self._others[name] = [value.detach().clone()] * len(self)
        self._stacked[name] = value.new_empty(0, *value.shape)

    def replace(self, name: str, stacked: Tensor) -> None:
        """Gives a tensor other values, of any one shape, in all tasks."""
        self._others[name], self._stacked[name] = list(stacked.unbind()), stacked

    def append(self, task: Mapping[str, Tensor]) -> None:
        """Copies a task in, whole or not at all."""
        if task.keys() != {*self.masks, *self._others}:
            raise ValueError(f"a task must hold {sorted([*self.masks, *self._others])}; got {sorted(task)}")
        masks = [BitMask(task[name], stack.shape) for name, stack in self.masks.items()]
        for name, like in self._stacked.items():
            if task[name].shape != like.shape[1:]:
                raise ValueError(
                    f"{name} must have shape {tuple(like.shape[1:])}; got {tuple(task[name].shape)}"
                )
        for stack, mask in zip(self.masks.values(), masks, strict=True):
            stack.append(mask)
        for name, values in self._others.items():
            values.append(task[name].detach().to(self._stacked[name], copy=True))

    def task(self, number: int) -> Tensors:
        words = {name: stack.words[number] for name, stack in self.masks.items()}
        return words | {name: values[number] for name, values in self._others.items()}

    def stacked(self) -> Tensors:
        """Everything, with tasks as the first dimension."""
        for name, values in self._others.items():
            if len(self._stacked[name]) != len(values):
                with torch.inference_mode(False):  # they outlive the caller's mode
                    self._stacked[name] = torch.stack(values)
                    values[:] = self._stacked[name].unbind()
        return {name: stack.words for name, stack in self.masks.items()} | self._stacked

    def fingerprint(self) -> Tensor:
        """Of all the masks."""
        return fingerprint_of([stack.words for stack in self.masks.values()])

    def subset(self, numbers: Sequence[int]) -> "TaskBank":
        stacked = self.stacked()
        masks = {name: stack[numbers] for name, stack in self.masks.items()}
        return TaskBank(masks, {name: stacked[name][list(numbers)] for name in self._others})

    def applying(self, function: Callable[[Tensor], Tensor]) -> "TaskBank":
        """As `Module._apply`."""
        stacked, move = self.stacked(), sparing(function)
        masks = {name: MaskStack(move(stack.words), stack.shape) for name, stack in self.masks.items()}
        return TaskBank(masks, {name: move(stacked[name]) for name in self._others})

    def mean_mask(self, name: str) -> Tensor:
        """float32. Each mask is read once, however often this is asked."""
        stack = self.masks[name]
        counted, total = self._mask_totals.get(name) or (
            0,
            torch.zeros((), dtype=torch.float32, device="cpu"),
        )
        if counted < len(stack):
            new = MaskStack(stack.words[counted:], stack.shape)
            ones = torch.ones(stack.shape, dtype=torch.float32, device=stack.device)
            total = total + superpose(ones, new, ones.new_ones(len(new)))
            self._mask_totals[name] = len(stack), total
        return total / len(stack)
