"""Drops the nodes that need not run on every call."""

from functools import cache
from typing import Any

from torch import fx
from torch.fx import Node

from ...runtime.torch_compat import assert_on_device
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


def drop_unused(graph: fx.Graph) -> None:
    """Such as a weight that was built for its dtype to be read. Assertions have no value, and stay."""
    for node in reversed(list(graph.nodes)):
        has_value = value_of(node) or node.meta.get("is_size") or name_of(node) in _SPLITS
        if name_of(node) and has_value and not (node.users or may_write(node)):
            graph.erase_node(node)
