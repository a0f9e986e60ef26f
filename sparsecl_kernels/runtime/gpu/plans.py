"""Plans that are built on a stream, and so are not ready when they are returned."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from threading import Thread
from typing import Any

import torch
from torch import Tensor

from ..plans import Plan, plan_for
from ..torch_compat import tree_leaves
from .graphs import keep_for_graph


@dataclass
class _Pending:
    plan: Any = None
    built: torch.cuda.Event | None = None  # until it is known to have passed

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in tree_leaves(self.plan))


def _pending(*_: object) -> _Pending:
    return _Pending()


def _build_apart(build: Callable[[], Plan]) -> Plan:
    """On another thread: `torch.compile` points this one at a CUDA graph's pool, where nothing may stay."""
    stream, outcome = torch.cuda.current_stream(), Future[Plan]()

    def on_stream() -> None:
        try:
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                outcome.set_result(build())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=on_stream).start()  # an executor takes no work once the main thread has ended
    return outcome.result()


def device_plan(indices: tuple[Tensor, ...], build: Callable[..., Plan], *settings: Hashable) -> Plan:
    """`plan_for`, safe to use from any stream and inside a CUDA graph. `build` must not synchronise."""
    if not indices[0].is_cuda:
        return plan_for(indices, build, *settings)
    kept = plan_for(indices, _pending, build, *settings)
    if kept.plan is not None and kept.built is None and not torch.cuda.is_current_stream_capturing():
        return kept.plan
    with torch.cuda.device(indices[0].device):
        if torch.cuda.is_current_stream_capturing():
            # What a graph builds exists only once it is replayed, so no other call may count on it.
            plan = build(*indices, *settings) if kept.plan is None else kept.plan
            keep_for_graph(plan)
            return plan
        built = kept.built
        if kept.plan is None:
            plan = _build_apart(partial(build, *indices, *settings))
            kept.built = torch.cuda.current_stream().record_event()
            kept.plan = plan
        elif built is None or built.query():
            kept.built = None
        else:
            torch.cuda.current_stream().wait_event(built)
    return kept.plan
