"""The Dynamo back end, and the rewritten graphs that a fused model keeps.

Dynamo passes weights to a graph as inputs, and may use one graph for several blocks or models. A rewritten
graph has its weights packed and folded inside, so it is kept for one set of them, until they change.
"""

from collections.abc import Callable, Hashable, Sequence
from threading import RLock, local
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from ...runtime.backend import chosen_backend
from ...runtime.torch_compat import tree_leaves, write_counts
from .graph import described_copy
from .rewrite import rewrite
from .weights import Weights

_thread = local()


class Program(NamedTuple):
    """A rewritten graph, with the weights that it was made from and their state at the time."""

    run: Callable[..., Any]
    weights: list[Tensor]
    counted: list[Tensor]
    state: Hashable


class Programs:
    """Those of one model. Graphs that run inside `with programs:` keep theirs here, to be freed with it."""

    def __init__(self, model: nn.Module, is_watched: bool) -> None:
        """If the model `is_watched`, these programs are dropped when a weight moves to other memory."""
        self._model, self._is_watched = model, is_watched
        self._programs: dict[Hashable, Program] = {}
        self._derived: dict[Hashable, Any] = {}
        self._lock = RLock()
        self.graph_count = 0

    def __enter__(self) -> None:
        vars(_thread).setdefault("stack", []).append(self)

    def __exit__(self, *_: object) -> None:
        _thread.stack.pop()

    def run(self, graph: "CapturedGraph", inputs: Sequence[Any]) -> Any:
        program = self._programs.get(graph.key(inputs))
        if program is None or program.state != self._state_of(program.weights, program.counted):
            with self._lock:
                program = self._build(graph, inputs)
        return program.run(*inputs)

    def _state_of(self, weights: Sequence[Tensor], counted: Sequence[Tensor]) -> Hashable:
        return (
            chosen_backend(),
            *write_counts(counted),
            *map(Tensor.data_ptr, () if self._is_watched else weights),
        )

    def _build(self, graph: "CapturedGraph", inputs: Sequence[Any]) -> Program:
        held = {id(each) for module in self._model.modules() for each in tree_leaves(vars(module))}
        self._forget_stale(held)
        if (program := self._programs.get(graph.key(inputs))) is not None:
            return program  # another thread has made it
        positions = range(len(inputs)) if graph.positions is None else graph.positions
        constant = {
            at: inputs[at] for at in positions if isinstance(inputs[at], Tensor) and id(inputs[at]) in held
        }
        if graph.positions is not None and len(constant) < len(graph.positions):
            return Program(graph.unfused, [], [], None)  # this call brings weights of its own

        copy = described_copy(graph.described)
        placeholders = list(copy.find_nodes(op="placeholder"))
        weights = Weights({placeholders[at]: tensor for at, tensor in constant.items()}, self._derived)
        run = rewrite(copy, weights, graph.module)
        if graph.positions is None:
            self.graph_count += 1
            graph.positions = [at for at in constant if placeholders[at] in weights.used]
        used = [inputs[at] for at in graph.positions]
        counted = [each for each in used if not (each.is_inference() or id(each) in weights.indices)]
        program = self._programs[graph.key(inputs)] = Program(
            run, used, counted, self._state_of(used, counted)
        )
        return program

    def _forget_stale(self, held: set[int]) -> None:
        if any(
            program.state != self._state_of(program.weights, program.counted)
            or not held.issuperset(map(id, program.weights))
            for program in self._programs.values()
        ):
            self._programs.clear()
            self._derived.clear()


class CapturedGraph:
    """What Dynamo calls in place of a stretch of the model's Python."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.unfused = module, module.forward
        self.described = described_copy(module.graph)
        self.positions: list[int] | None = None  # of the inputs that its programs take for constants

    def key(self, inputs: Sequence[Any]) -> Hashable:
        return self, *map(id, map(inputs.__getitem__, self.positions or ()))

    def __call__(self, *inputs: Any) -> Any:
        return _thread.stack[-1].run(self, inputs)


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return CapturedGraph(module).__call__
