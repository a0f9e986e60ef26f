"""Moves a layer norm or an RMS norm into the int8 product that it follows, or else the one that it feeds.

Any other norm runs on a kernel of its own, with the sum before it.
"""

from itertools import dropwhile
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from ...ops.int8 import Norm
from ...ops.tokenwise import add_and_norm
from .epilogues import absorb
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
from .products import Int8Linear, product_of
from .weights import Weights


class FoundNorm(NamedTuple):
    x: Node
    norm: Norm
    nodes: list[Node]  # in their order; the last is the result


def fuse_norms(graph: fx.Graph, weights: Weights) -> None:
    for node in list(graph.nodes):
        if (found := _norm_at(node, weights)) and not (
            _move_into_source(*found) or _move_into_reader(*found)
        ):
            _run_with_its_sum(*found)


def _move_into_source(x: Node, norm: Norm, nodes: list[Node]) -> bool:
    product = product_of(x)
    free = isinstance(product, Int8Linear) and "norm_after" not in product.norms
    if not (free and set(x.users) <= set(nodes) and can_wait(x, nodes[-1])):
        return False
    product.norms["norm_after"] = norm
    absorb(x, nodes[-1], *nodes[:-1])
    return True


def _move_into_reader(x: Node, norm: Norm, nodes: list[Node]) -> bool:
    reader = only_user(nodes[-1])
    product = product_of(reader)
    free = isinstance(product, Int8Linear) and "norm_before" not in product.norms
    if not (reader and free and reader.args[1] is not nodes[-1] and can_wait(nodes[0], reader)):
        return False
    product.norms["norm_before"] = norm
    replace(nodes[-1], x, *nodes[:-1])
    return True


def _run_with_its_sum(x: Node, norm: Norm, nodes: list[Node]) -> None:
    *inner, last = nodes
    if not (value_of(last).is_contiguous and can_wait(nodes[0], last)):
        return
    terms: list[Any] = [x]
    while _is_sum_of_rows(total := terms[0]) and set(total.users) <= {*inner, last} and can_wait(total, last):
        terms, inner = [*total.args, *terms[1:]], [total, *inner]

    def step(*terms: Tensor) -> Tensor:
        return add_and_norm(list(terms), *norm)

    result = call_before(last, step, *terms, like=last)
    result.meta["is_tokenwise"] = all(value_of(each).shape == value_of(last).shape for each in terms)
    replace(last, result, *inner)


def _is_sum_of_rows(node: Node) -> bool:
    """Whether it adds to a tensor one of the same shape, or one that repeats along the leading dimensions."""
    if name_of(node) != "add" or len(node.args) != 2 or node.kwargs or not suits_kernels(*node.args):
        return False
    whole, repeated = (value_of(each).shape for each in node.args)
    rows = tuple(dropwhile(lambda size: size == 1, repeated))
    return whole == value_of(node).shape and bool(rows) and whole[-len(rows) :] == rows


def _norm_at(node: Node, weights: Weights) -> FoundNorm | None:
    name, nodes, bias = name_of(node), [node], None
    if name == "layer_norm":
        x, shape, weight, bias, eps = arguments_of(
            node, "input", "normalized_shape", "weight", "bias", eps=1e-5
        )
    elif name == "rms_norm":
        x, shape, weight, eps = arguments_of(node, "input", "normalized_shape", "weight", "eps")
        eps = 2.0**-23 if eps is None else eps
    elif name == "mul" and (formula := _written_out_rms_norm(node)):
        x, weight, eps, nodes = formula
        shape = value_of(weight).shape
    else:
        return None
    tensors = [each for each in (weight, bias) if each is not None]
    if not (suits_kernels(node, x, *tensors) and weights.known(tensors) and is_number(eps)):
        return None
    if not isinstance(shape, tuple | list) or tuple(shape) != value_of(x).shape[-1:]:
        return None
    weight, bias = weights.values(weight, bias)
    return FoundNorm(x, Norm(weight, bias, float(eps), name == "layer_norm"), nodes)


def _written_out_rms_norm(result: Node) -> tuple[Node, Node, float, list[Node]] | None:
    """`weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))`, with each product in either order."""
    scaled, weight = _operands(result, "mul", "mul")
    root, x = _operands(scaled, "mul", "rsqrt")
    shifted = root.args[0] if root else None
    mean, eps = _operands(shifted, "add", "mean")
    if mean is None or value_of(weight) is None or value_of(x) is None:
        return None
    squares, dim, keepdim = arguments_of(mean, "input", "dim", "keepdim")
    is_square = (name_of(squares), getattr(squares, "args", None)) in [
        ("pow", (x, 2)),
        ("square", (x,)),
        ("mul", (x, x)),
    ]
    inner: list[Any] = [squares, mean, shifted, root, scaled]
    if is_square and dim in (-1, len(value_of(x).shape) - 1) and keepdim and all(map(only_user, inner)):
        return x, weight, eps, [*inner, result]
    return None


def _operands(node: Any, name: str, first_name: str) -> tuple[Any, Any]:
    """Of a call of `name` on two operands: the one that calls `first_name`, and the other."""
    if name_of(node) == name and len(node.args) == 2 and not node.kwargs:
        for first, other in node.args, node.args[::-1]:
            if name_of(first) == first_name:
                return first, other
    return None, None
