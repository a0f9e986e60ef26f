"""Joins int8 products: those that read one input, and the two or three of a feed-forward block."""

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx import Node

from ...formats import Int8Weight, Pattern
from ...formats.pattern import narrowed
from .graph import call_before, can_wait, name_of, only_user, replace, value_of
from .products import Int8Linear, add_product, product_nodes, product_of
from .weights import Weights


def join_feed_forwards(graph: fx.Graph, weights: Weights) -> None:
    for node in product_nodes(graph, Int8Linear):
        down, (hidden, residual) = product_of(node), node.args
        if (
            down.activation
            or not isinstance(hidden, Node)
            or only_user(hidden) is not node
            or hidden is residual
        ):
            continue
        gated = name_of(hidden) == "mul" and len(hidden.all_input_nodes) == 2
        ups = hidden.all_input_nodes if gated else [hidden]
        if not all(_is_bare(up) and len(up.users) == 1 and can_wait(up, node) for up in ups):
            continue
        ups.sort(key=lambda up: product_of(up).activation is None)
        first, last = product_of(ups[0]), product_of(ups[-1])
        if gated and (last.activation or first.weight.shape != last.weight.shape or not _can_stack(ups)):
            continue
        weight, bias = _stacked(ups, weights) if gated else (first.weight, first.bias)
        block = Int8Linear(weight, bias, activation=first.activation, down=down, gated=gated)
        replace(node, add_product(node, block, ups[0].args[0], residual), *(ups if gated else ()), hidden)


def stack_projections(graph: fx.Graph, weights: Weights) -> None:
    """Query, key and value become one product, so their input is quantised once. They leave as its views."""
    readers = defaultdict(list)
    for node in product_nodes(graph, Int8Linear):
        if _is_bare(node) and not product_of(node).activation:
            readers[node.args[0]].append(node)
    for x, nodes in readers.items():
        # A decoder's every layer reads the encoder's output, and those need not be held at once.
        if not (2 <= len(nodes) <= 3 and _can_stack(nodes) and can_wait(nodes[0], nodes[-1])):
            continue
        whole = add_product(nodes[0], Int8Linear(*_stacked(nodes, weights)), x)
        whole.meta["value"] = None
        widths = [value_of(node).shape[-1] for node in nodes]
        parts = call_before(nodes[0], torch.split_with_sizes, whole, widths, -1)
        for index, node in enumerate(nodes):
            part = call_before(node, operator.getitem, parts, index, like=node)
            part.meta["columns"] = whole, sum(widths[:index])
            replace(node, part)


def _is_bare(node: Node) -> bool:
    product = product_of(node)
    return isinstance(product, Int8Linear) and product.down is None and node.args[1] is None


def _can_stack(nodes: Sequence[Node]) -> bool:
    first, *others = (product_of(node).weight for node in nodes)
    return len({node.args[0] for node in nodes}) == 1 and all(
        (first.pattern is None) == (other.pattern is None) and _same(first.input_scales, other.input_scales)
        for other in others
    )


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else first.equal(second)


def _stacked(nodes: Sequence[Node], weights: Weights) -> tuple[Int8Weight, Tensor | None]:
    products = [product_of(node) for node in nodes]
    return weights.derived(
        _stack, [(each.weight.values, each.weight.scales, each.bias) for each in products], products
    )


def _stack(products: Sequence[Int8Linear]) -> tuple[Int8Weight, Tensor | None]:
    values, scales, patterns, input_scales = zip(*(each.weight for each in products), strict=True)
    pattern = None if patterns[0] is None else _stack_patterns(patterns)
    weight = Int8Weight(torch.cat(values), torch.cat(scales), pattern, input_scales[0])
    if all(each.bias is None for each in products):
        return weight, None
    biases = [torch.zeros_like(each.weight.scales) if each.bias is None else each.bias for each in products]
    return weight, torch.cat(biases)


def _stack_patterns(patterns: Sequence[Pattern]) -> Pattern:
    lengths = torch.cat([each.crow.diff() for each in patterns])
    crow = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)
    return narrowed(crow, torch.cat([each.col for each in patterns]), (len(lengths), patterns[0].shape[1]))
