"""A model's forward as `torch.fx` graphs: traced symbolically, or recorded from a call on an example."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ...runtime.torch_compat import tree_leaves, tree_map_only
from ...surgery.calling import copied
from ...surgery.kinds import classify

Example = Tensor | tuple[Any, ...] | Mapping[str, Any]

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class TracingError(ValueError):
    """The forward cannot be followed without an example."""


def traced(model: nn.Module, example: Example | None) -> list[fx.Graph]:
    """One graph for evaluation and one for training, which may call further layers.

    Targets name the model's modules and tensors. With an `example`, nodes have a "shape" in their `meta`.
    """
    if not isinstance(example, Tensor | tuple | Mapping | None):
        raise TypeError(f"example must be a tensor, a tuple or a mapping; got {type(example).__name__}")
    graphs = []
    for training in False, True:
        # A copy, since a forward may store what it is given.
        copy = copied(model, {each: each for each in model.parameters()})
        for module in copy.modules():
            module.training = training and not _is_leaf(module)
        with (
            torch.no_grad(),
            torch.random.fork_rng({each.device for each in copy.parameters() if each.is_cuda}),
        ):
            graphs.append(_symbolic(copy) if example is None else _Recorder(copy).record(example))
    return graphs


def call_on(model: nn.Module, example: Example) -> Any:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def _is_leaf(module: nn.Module) -> bool:
    if classify(module) or isinstance(module, NORMS):
        return True
    source = type(module).__module__
    if source.startswith(("torch.nn.", "sparsecl_kernels.nn.")):
        return not isinstance(module, _CONTAINERS)
    return source.startswith("sparsecl_kernels.") and not [*module.children()]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_leaf(m)


class _Caller(nn.Module):
    """Leaves the optional arguments out, which `torch.fx` would take as given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        arguments = inspect.signature(self.model.forward).parameters.values()
        needed = sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments)
        return self.model(*[x] * max(needed, 1))


def _symbolic(model: nn.Module) -> fx.Graph:
    try:
        graph = _Tracer().trace(_Caller(model))
    except Exception as error:  # a forward can fail on symbols in any way
        raise TracingError(
            f"the forward of {type(model).__name__} cannot be followed without an input ({error}); "
            "pass one batch as example"
        ) from error
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = node.target.partition(".")[2]
    return graph


class _Recorder(TorchFunctionMode):
    """Notes the calls of leaf modules, and of torch's functions outside them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.graph, self.depth = model, fx.Graph(), 0
        self.modules = {module: name for name, module in model.named_modules() if _is_leaf(module)}
        self.state = {id(each): name for name, each in (*model.named_parameters(), *model.named_buffers())}
        self.nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # the tensor is held so that its id stays its own

    def record(self, example: Example) -> fx.Graph:
        for module in self.modules:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, prepend=True, with_kwargs=True)
        try:
            with self:
                output = call_on(self.model, example)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"the model cannot be called on example: {error}") from error
        self.graph.output([self._node(each) for each in _tensors_in(output)])
        return self.graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if not self.depth:
            if func.__name__ == "__get__":  # a property, such as `shape`
                self._add("call_function", getattr, (*args, func.__self__.__name__), {}, output)
            else:
                self._add("call_function", func, args, kwargs or {}, output)
        return output

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.depth += 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.depth == 1:
            self._add("call_module", self.modules[module], args, kwargs, output)
        self.depth -= 1

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, output: Any) -> None:
        args, kwargs = tree_map_only(Tensor, self._node, (args, dict(kwargs)))
        node = self.graph.create_node(kind, target, args, kwargs, name="call")
        for each in _tensors_in(output):
            self._note(each, node)

    def _node(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self.nodes:
            name = self.state.get(id(tensor))
            self._note(tensor, self.graph.create_node("get_attr" if name else "placeholder", name or "x"))
        return self.nodes[id(tensor)][0]

    def _note(self, tensor: Tensor, node: fx.Node) -> None:
        self.nodes[id(tensor)], node.meta["shape"] = (node, tensor), tensor.shape


def _tensors_in(output: Any) -> list[Tensor]:
    """In containers, and in the attributes of an object such as a dataclass."""
    leaves = (
        each if isinstance(each, Tensor) else getattr(each, "__dict__", ()) for each in tree_leaves(output)
    )
    return [each for each in tree_leaves(list(leaves)) if isinstance(each, Tensor)]
