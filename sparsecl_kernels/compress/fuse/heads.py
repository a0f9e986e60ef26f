"""Lets attention read its heads straight from the projections, and write them as the next one reads them."""

from typing import Any

from torch.fx import Node

from ...ops.attention import Columns
from .graph import name_of, only_user, value_of
from .products import product_of

_VIEWS = frozenset(["reshape", "unflatten", "transpose", "permute", "getitem", "split", "chunk", "unbind"])


def columns_of(operand: Node) -> tuple[Node, Columns] | None:
    """The `(batch, tokens, features)` product that a `(batch, heads, tokens, width)` operand views."""
    source: Any = operand
    while name_of(source) in _VIEWS and "columns" not in source.meta:
        source = source.args[0]
    if not (product_of(source) or "columns" in source.meta):
        return None
    heads, whole = value_of(operand), value_of(source)
    if (
        heads is None
        or whole is None
        or len(whole.shape) != 3
        or heads.memory != whole.memory
        or not whole.is_contiguous
    ):
        return None
    batch, count, tokens, width = heads.shape
    side_by_side = whole.strides[0], 0 if count == 1 else width, whole.strides[1], 1
    fixed = all(isinstance(each, int) for each in (count, width, heads.offset, whole.shape[2]))
    if not (fixed and (batch, tokens) == whole.shape[:2] and heads.strides == side_by_side):
        return None
    if heads.offset + count * width > whole.shape[2]:
        return None
    source, start = source.meta.get("columns", (source, 0))
    return source, Columns(start + heads.offset, count, width)


def joining_of_heads(result: Node) -> list[Node] | None:
    """The nodes that take `(batch, heads, tokens, width)` to `(batch, tokens, heads * width)`, in order."""
    batch, heads, tokens, width = value_of(result).shape
    nodes, steps = [result], list[Node]()
    while (user := only_user(nodes[-1])) and (name_of(user) == "contiguous" or len(steps) < 2):
        nodes.append(user)
        steps += [] if name_of(user) == "contiguous" else [user]
    if len(steps) < 2 or not (isinstance(heads, int) and isinstance(width, int)):
        return None
    swap, join = steps
    swaps = (name_of(swap), swap.args[1:]) in [
        ("transpose", (1, 2)),
        ("transpose", (2, 1)),
        ("permute", (0, 2, 1, 3)),
    ]
    joins = name_of(join) in ("reshape", "flatten") and value_of(join).shape == (batch, tokens, heads * width)
    return nodes[1:] if swaps and joins else None
