"""Remembers what depends only on the inputs' sizes: positions, causal masks, rotations."""

import operator
from functools import lru_cache

import torch
from torch import fx
from torch.fx import Node

from .graph import call_before, may_write, name_of, value_of
from .weights import Weights

_PURE = frozenset(
    {"arange", "zeros", "ones", "full", "new_ones", "new_zeros", "zeros_like", "ones_like", "full_like"}
    | {"getitem", "unsqueeze", "expand", "reshape", "permute", "transpose", "contiguous", "cat", "gather"}
    | {"to", "float", "long", "add", "sub", "mul", "truediv", "floordiv", "neg", "abs", "log", "sin", "cos"}
    | {"min", "where", "ge", "gt", "le", "lt", "eq", "and_", "or_", "sym_sum"}
    | {"embedding", "sparsecl::int8_embedding"}
)
_REMEMBERED = 4


def hoist_size_work(graph: fx.Graph, weights: Weights) -> None:
    (output,) = graph.find_nodes(op="output")
    writers = [node for node in graph.nodes if may_write(node)]
    exposed = [each for node in (output, *writers) for each in node.all_input_nodes]
    exposed += [
        each
        for node in exposed
        if node.meta.get("ours")
        for each in node.all_input_nodes
        if _may_alias(node, each)
    ]
    reachable = {value_of(each).memory for each in exposed if value_of(each)}

    placeholders = list(graph.find_nodes(op="placeholder"))
    sizes = [node for node in placeholders if node.meta.get("is_size")]
    constants = [
        node
        for node in placeholders
        if weights.known(node) and value_of(node) and value_of(node).memory not in reachable
    ]
    ready, hoisted = {*sizes, *constants}, dict[Node, None]()
    for node in graph.nodes:
        is_safe = node.meta.get("is_size") or (value_of(node) and value_of(node).memory not in reachable)
        if (
            name_of(node) in _PURE
            and is_safe
            and ready.issuperset(node.all_input_nodes)
            and not may_write(node)
        ):
            ready.add(node)
            hoisted[node] = None
    results = [node for node in hoisted if any(user not in hoisted for user in node.users)]
    if not results:
        return

    inner = fx.Graph()
    read = [each for each in constants if any(user in hoisted for user in each.users)]
    copies = {node: inner.placeholder(node.name) for node in (*read, *sizes)}
    for node in hoisted:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in results))
    compute, tensors = fx.GraphModule(torch.nn.Module(), inner).forward, weights.values(*read)

    @lru_cache(_REMEMBERED)
    def for_sizes(*sizes: int) -> tuple[object, ...]:
        return compute(*tensors, *sizes)

    first = next(node for node in graph.nodes if node.op != "placeholder")
    remembered = call_before(first, for_sizes, *sizes)
    for index, node in enumerate(results):
        node.replace_all_uses_with(call_before(first, operator.getitem, remembered, index, like=node))
    for node in reversed(hoisted):
        graph.erase_node(node)


def _may_alias(node: Node, source: Node) -> bool:
    return value_of(node) is not None and value_of(node) == value_of(source)
