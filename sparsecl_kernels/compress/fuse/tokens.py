"""Leaves out the tokens that nothing reads.

A classifier reads one token of its last layer, and `generate` the last. Products and norms treat each token
by itself, and attention each query, so that choice can be made before them.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from .graph import call_before, can_wait, replace, value_of
from .products import product_of

_ALL = slice(None)


def skip_unread_tokens(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        inputs, users = _tokenwise_inputs(node), list(node.users)
        is_attention = node.meta.get("has_free_queries")
        if (
            not ((inputs or is_attention) and users)
            or len({repr(_chosen_tokens(user)) for user in users}) != 1
        ):
            continue
        if (tokens := _chosen_tokens(users[0])) is None or not can_wait(node, max(users)):
            continue
        if len(users) > 1 and not all(user.meta.get("ours") for user in users):
            continue  # the caller may tell two views apart
        shape = value_of(users[0]).shape
        if is_attention:
            node.target = _for_some_queries(node.target, tokens)
        for source in inputs:
            chosen = call_before(node, operator.getitem, source, (_ALL, tokens))
            whole = value_of(source)
            chosen.meta["value"] = whole._replace(shape=(*shape[:-1], whole.shape[-1]), is_contiguous=False)
            node.replace_input_with(source, chosen)
        node.meta["value"] = value_of(users[0])
        for user in users:
            replace(user, node)


def _for_some_queries(attend: Callable[..., Tensor], tokens: int | slice) -> Callable[..., Tensor]:
    rows = tokens if isinstance(tokens, slice) else slice(tokens, tokens + 1 or None)

    def attend_for_some(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            mask = mask[..., rows, :]
        out = attend(query[:, rows].contiguous(), key, value, mask)
        return out if rows is tokens else out[:, 0]

    return attend_for_some


def _tokenwise_inputs(node: Node) -> list[Node]:
    """Those that hold a row for each token, if the node maps `(batch, tokens, features)` row by row."""
    value, product = value_of(node), product_of(node)
    if value is None or len(value.shape) != 3:
        return []
    is_tokenwise = node.meta.get("is_tokenwise") if product is None else not product.geometry
    return node.all_input_nodes if is_tokenwise else []


def _chosen_tokens(node: Node) -> Any:
    """The `i` of `x[:, i]` or `x[:, i, :]`, if it is a fixed index or slice that leaves some out."""
    index = node.args[1] if node.target is operator.getitem else None
    if not isinstance(index, tuple) or len(index) < 2 or len(node.all_input_nodes) != 1:
        return None
    batch, tokens, *features = index
    chooses = type(tokens) is int or (isinstance(tokens, slice) and tokens not in (_ALL, slice(0, None)))
    return tokens if chooses and batch == _ALL and features in ([], [_ALL], [Ellipsis]) else None
