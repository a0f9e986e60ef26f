"""Finds attention, as one call of torch or written out, and hands it to the attention kernel."""

import math
import operator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from ...ops.attention import attention_on_columns, unchecked_attention
from .graph import (
    arguments_of,
    call_before,
    can_wait,
    is_number,
    name_of,
    only_user,
    replace,
    suits_kernels,
    value_of,
)
from .heads import columns_of, joining_of_heads
from .products import Int8Linear, product_of

_NEAREST = 12  # nodes between a projection and attention: views, a rotation, a cache


class FoundAttention(NamedTuple):
    query: Node
    key: Node
    value: Node
    masks: list[Node]  # one bool, or any number that are added
    scale: float | None
    causal: bool
    nodes: list[Node]  # in their order; the last is the result
    key_is_transposed: bool = False
    mask_hides: bool = False


def fuse_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        read = {"scaled_dot_product_attention": _called, "matmul": _written_out}.get(name_of(node))
        if read and (found := read(node)) and _suits_kernel(found):
            _replace(found)


def _attention(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return unchecked_attention(query, key, value, *options)


def _replace(found: FoundAttention) -> None:
    *inner, last = found.nodes
    key: Any = found.key
    if found.key_is_transposed:
        is_swap = name_of(key) == "transpose" and {*key.args[1:]} in ({2, 3}, {-1, -2})
        key = key.args[0] if is_swap else call_before(last, torch.transpose, key, 2, 3)
    mask = reduce(partial(call_before, last, operator.add), found.masks) if found.masks else None
    mask = call_before(last, torch.logical_not, mask) if found.mask_hides else mask
    scale = 1 / math.sqrt(value_of(found.query).shape[3]) if found.scale is None else float(found.scale)
    options, operands = (scale, found.causal, _comes_from_int8(found.value)), (found.query, key, found.value)
    views, joining = [each for each in map(columns_of, operands) if each], joining_of_heads(last)
    if len(views) == 3 and joining:
        sources, columns = zip(*views, strict=True)
        step = call_before(last, attention_on_columns(columns, *options), *sources, mask, like=joining[-1])
        step.meta["has_free_queries"] = not found.causal  # a causal mask counts them from the first
        replace(joining[-1], step, *found.nodes, *joining[:-1])
    else:
        replace(last, call_before(last, _attention, *operands, mask, *options, like=last), *inner)


def _comes_from_int8(node: Node) -> bool:
    """Then its numbers are already far coarser than the kernel's int16."""
    frontier = [node]
    for _ in range(_NEAREST):
        if products := [product for product in map(product_of, frontier) if product]:
            return all(isinstance(product, Int8Linear) for product in products)
        frontier = list({source for each in frontier for source in each.all_input_nodes})
    return False


def _suits_kernel(found: FoundAttention) -> bool:
    operands = found.query, found.key, found.value
    if not suits_kernels(*operands, found.nodes[-1]) or any(
        len(value_of(each).shape) != 4 for each in operands
    ):
        return False
    # torch has checked that the sizes agree, unless one of them is broadcast. A size that varies is never 1.
    query, key, value = (value_of(each).shape for each in operands)
    if (
        len({(each[0] == 1) for each in (query, key, value)}) > 1
        or key[1] != value[1]
        or query[1] == 1 != key[1]
    ):
        return False
    has_scale = found.scale is not None or isinstance(query[3], int)
    return has_scale and all(value_of(each).dtype in (torch.bool, torch.float32) for each in found.masks)


def _called(node: Node) -> FoundAttention | None:
    *operands, mask, dropout, causal, scale = arguments_of(
        node, "query", "key", "value", "attn_mask", dropout_p=0.0, is_causal=False, scale=None
    )
    if dropout != 0 or not isinstance(causal, bool) or not (scale is None or is_number(scale)):
        return None
    query, key, value = operands
    return FoundAttention(query, key, value, [] if mask is None else [mask], scale, causal, [node])


def _written_out(node: Node) -> FoundAttention | None:
    """`softmax(query @ key * scale + mask) @ value`, where `masked_fill` may stand for the sum."""
    weights, value = arguments_of(node, "input", "other")
    if name_of(weights) != "softmax" or not suits_kernels(weights):
        return None
    scores, dim = arguments_of(weights, "input", "dim")
    nodes, masks, scale = [weights, node], [], 1.0
    if mask_hides := name_of(scores) in ("masked_fill", "masked_fill_") and scores.args[2:] == (-math.inf,):
        nodes, masks, scores = [scores, *nodes], [scores.args[1]], scores.args[0]
    while (
        not mask_hides and name_of(scores) in ("add", "iadd") and suits_kernels(*scores.args, *scores.kwargs)
    ):
        nodes, masks, scores = [scores, *nodes], [scores.args[1], *masks], scores.args[0]
    while name_of(scores) in ("mul", "truediv") and is_number(factor := scores.args[-1]) and factor:
        scale *= factor if name_of(scores) == "mul" else 1 / factor
        nodes, scores = [scores, *nodes], scores.args[0]
    nodes = [scores, *nodes]
    if name_of(scores) != "matmul" or dim not in (-1, 3) or not all(map(only_user, nodes[:-1])):
        return None
    if not can_wait(scores, node, *nodes) or not {value, *masks}.isdisjoint(nodes):
        return None
    if value_of(scores).shape != value_of(weights).shape:  # the mask adds dimensions
        return None
    query, key = arguments_of(scores, "input", "other")
    return FoundAttention(query, key, value, masks, scale, False, nodes, True, mask_hides)
