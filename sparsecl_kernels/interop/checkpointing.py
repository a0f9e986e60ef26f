"""Lets a layer that changes its state in `forward` repeat itself when a checkpoint recomputes it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..runtime.torch_compat import (
    current_autograd_node,
    current_backward_pass,
    is_forward_grad_enabled,
    next_sequence_number,
    saved_tensors_hooks,
)

# A reentrant checkpoint leaves no trace by which to tell that it is over, so only so many calls are kept.
_REENTRANT_CALLS = 1024


@dataclass(frozen=True)
class _Call:
    clock: int  # the sequence number of the next autograd node
    value: Tensor


def _region() -> Any:
    """What stands for the enclosing non-reentrant checkpoint, and lives as long as its graph; or None."""
    hooks = saved_tensors_hooks(True)
    return hooks[1] if hooks and hooks[1].__module__ == "torch.utils.checkpoint" else None


class Replay:
    """The values that a layer's calls used inside checkpoints. Copies start empty."""

    def __init__(self) -> None:
        self._regions: WeakKeyDictionary[Any, list[_Call]] = WeakKeyDictionary()
        self._reentrant: deque[_Call] = deque(maxlen=_REENTRANT_CALLS)
        self._recomputation: tuple[int, int] | None = None
        self._pending: deque[_Call] = deque()

    def __reduce__(self) -> tuple[Callable[[], "Replay"], tuple[()]]:
        return Replay, ()

    def record(self, value: Tensor) -> None:
        call = _Call(next_sequence_number(), value)
        if not is_forward_grad_enabled() and not torch.is_inference_mode_enabled():
            self._reentrant.append(call)  # inside the `forward` of an autograd function
        elif (region := _region()) is not None:
            self._regions.setdefault(region, []).append(call)

    def recall(self) -> Tensor | None:
        """The value of the call that is being recomputed, or None if this call is a new one."""
        node = current_autograd_node()
        if node is None:
            return None
        recomputation = current_backward_pass(), node._sequence_nr()
        if recomputation != self._recomputation:
            self._recomputation, self._pending = recomputation, deque(self._calls_behind(recomputation[1]))
        return self._pending.popleft().value if self._pending else None

    def _calls_behind(self, node: int) -> list[_Call]:
        """A reentrant checkpoint's node precedes its calls. Any other is recomputed from within."""
        if _region() is not None:
            begun = [calls for calls in self._regions.values() if calls[0].clock <= node]
            return begun[-1] if begun else []
        if len(self._reentrant) == _REENTRANT_CALLS and self._reentrant[0].clock > node:
            raise RuntimeError(
                f"a layer repeats only its last {_REENTRANT_CALLS - 1} calls inside reentrant checkpoints; "
                "pass use_reentrant=False"
            )
        return [call for call in self._reentrant if call.clock > node]
