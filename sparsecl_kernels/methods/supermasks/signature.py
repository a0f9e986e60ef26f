"""Telling a model's own inputs from the task, in a call of its wrapper."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Signature(NamedTuple):
    """Whether the model takes exactly one positional input, and the name of an optional second."""

    takes_one_input: bool
    optional_second: str | None

    @classmethod
    def of(cls, model: nn.Module) -> "Signature":
        found = inspect.signature(model.forward).parameters.values()
        positional = [each for each in found if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
        one = len(positional) == 1 and positional[0].kind is not inspect.Parameter.VAR_POSITIONAL
        return cls(one, next((each.name for each in positional[1:2] if each.default is not each.empty), None))

    def sorted_out(self, inputs: tuple[Any, ...], named: dict[str, Any], task: Any) -> tuple[Any, Any]:
        """The model's inputs and the task. Around a model of one input, the call is `(x, task)`."""
        if len(inputs) == 2 and task is None:
            if self.takes_one_input:
                return inputs[:1], inputs[1]
            if self.optional_second and _could_be_task(inputs[1]):
                raise TypeError(f"the second argument could be task or {self.optional_second}; name it")
        if self.takes_one_input and not inputs and named.keys() == {"x"}:
            return (named.pop("x"),), task
        return inputs, task


def _could_be_task(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() < 2 and not (value.is_floating_point() or value.dtype is torch.bool)
    return hasattr(value, "__index__") and not isinstance(value, bool)
