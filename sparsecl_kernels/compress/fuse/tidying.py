"""Drops the work that need not be done on every call."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import fx
from torch.fx import Node

from ...runtime.op import NAMESPACE, OPS, Op
from ...runtime.torch_compat import assert_on_device, tree_leaves
from .graph import arguments_of, may_write, name_of, replace, run, value_of
from .weights import Weights

_DROPOUTS = frozenset(["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"])
_SPLITS = frozenset(["split", "split_with_sizes", "chunk", "unbind", "size"])


def drop_identities(graph: fx.Graph) -> None:
    """Dropout in evaluation, and casts and reshapes that change nothing, would hide the patterns."""
    for node in list(graph.nodes):
        name = name_of(node)
        if name in _DROPOUTS and "functional" in getattr(node.target, "__module__", ""):
            x, share, training = arguments_of(node, "input", p=0.5, training=True)
            if training is False or share == 0:
                replace(node, x)
        elif name in ("to", "float", "type", "type_as", "view", "reshape") and node.args:
            source = node.args[0]
            if isinstance(source, Node) and value_of(node) and value_of(node) == value_of(source):
                replace(node, source)


def check_weights_once(graph: fx.Graph, weights: Weights) -> None:
    """Runs the assertions that layers make about their own tensors. Changing those makes a new program."""

    @cache
    def is_constant(node: Node) -> bool:
        if node.op == "placeholder":
            return weights.known(node)
        sources = node.all_input_nodes
        return bool(name_of(node) and sources) and not may_write(node) and all(map(is_constant, sources))

    def evaluate(node: Node) -> Any:
        return weights.values(node)[0] if node.op == "placeholder" else run(node, evaluate)

    for node in list(graph.nodes):
        if node.target is assert_on_device and is_constant(node):
            evaluate(node)
            graph.erase_node(node)


def forget_written_weights(graph: fx.Graph, weights: Weights) -> None:
    """A tensor that the graph itself writes to is state, and no constant."""
    targets = (node.kwargs.get("out", node.args[:1]) for node in graph.nodes if may_write(node))
    written = {value.memory for value in map(value_of, tree_leaves(list(targets))) if value}
    for node in graph.find_nodes(op="placeholder"):
        if (value := value_of(node)) and value.memory in written:
            weights.forget(node)


def skip_dispatcher(graph: fx.Graph) -> None:
    """Dynamo records this package's ops as calls through torch's dispatcher, which eager calls go round."""
    for node in graph.nodes:
        namespace, _, name = name_of(node).partition("::")
        if namespace == NAMESPACE and not node.kwargs:
            node.target = _as_function(OPS[name])


def _as_function(op: Op) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return op(*args)

    return call


def drop_unused(graph: fx.Graph) -> None:
    """Such as a weight that was built for its dtype to be read. Assertions have no value, and stay."""
    for node in reversed(list(graph.nodes)):
        has_value = value_of(node) or node.meta.get("is_size") or name_of(node) in _SPLITS
        if name_of(node) and has_value and not (node.users or may_write(node)):
            graph.erase_node(node)
