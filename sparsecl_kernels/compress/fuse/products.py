"""The products of a graph, each with its weights and all that it has taken in so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from ...formats import Int8Weight, Pattern
from ...formats.pattern import checked_block, entry_rows
from ...ops.convolution import sparse_conv2d
from ...ops.dense import quick_linear
from ...ops.epilogue import activation_code, finish_
from ...ops.int8 import Norm, int8_conv2d, int8_feed_forward, int8_linear, prepared
from ...ops.sparse import sparse_linear
from .graph import arguments_of, call_before, name_of, replace, suits_kernels, value_of
from .weights import Weights

Step = Callable[[Tensor, Tensor | None], Tensor]


@dataclass
class Product:
    """A node that holds one in `meta["product"]` has the arguments `(x, residual)`."""

    weight: Any
    bias: Tensor | None
    geometry: Sequence[Any] = ()  # of a convolution: kernel, stride, padding, dilation and groups
    pattern: Any = None  # of a float weight that is sparse
    activation: str | None = None

    def scaled_weight(self, gains: Tensor) -> Any:
        """The weight with each output multiplied by its gain."""
        if isinstance(self.weight, Int8Weight):
            return self.weight._replace(scales=self.weight.scales * gains)
        if self.pattern is not None:
            return self.weight * gains[entry_rows(self.pattern.crow, self.pattern.nnz)]
        return self.weight * gains.view(-1, *[1] * (self.weight.dim() - 1))

    def step(self) -> Step:
        raise NotImplementedError

    def _finished(self, product: Callable[[Tensor], Tensor]) -> Step:
        code = activation_code(self.activation)
        return lambda x, residual: finish_(product(x), residual, code)


@dataclass
class Int8Linear(Product):
    """With `down`, it is a whole feed-forward block, and `activation` lies between the two products."""

    norms: dict[str, Norm] = field(default_factory=dict)
    down: Product | None = None
    gated: bool = False

    def step(self) -> Step:
        options: dict[str, Any] = {"activation": self.activation, **self.norms}
        if self.down is None:
            return prepared(int8_linear, self.weight, self.bias, **options)
        layers = self.weight, self.bias, self.down.weight, self.down.bias
        return prepared(int8_feed_forward, *layers, gated=self.gated, **options)


class Int8Convolution(Product):
    in_place = False

    def step(self) -> Step:
        kernel, *rest = self.geometry
        return prepared(
            int8_conv2d,
            self.weight,
            kernel,
            self.bias,
            *rest,
            activation=self.activation,
            in_place=self.in_place,
        )


class SparseLinear(Product):
    def step(self) -> Step:
        product = partial(sparse_linear, values=self.weight, pattern=self.pattern, bias=self.bias)
        return lambda x, residual: product(x, activation=self.activation, residual=residual)


class SparseConvolution(Product):
    def step(self) -> Step:
        kernel, *rest = self.geometry
        return self._finished(lambda x: sparse_conv2d(x, self.weight, self.pattern, kernel, self.bias, *rest))


class DenseLinear(Product):
    def step(self) -> Step:
        return self._finished(lambda x: quick_linear(x, self.weight, self.bias))


class DenseConvolution(Product):
    def step(self) -> Step:
        return self._finished(lambda x: functional.conv2d(x, self.weight, self.bias, *self.geometry[1:]))


def product_of(node: Any) -> Any:
    """The `Product` that a node computes, or None."""
    return node.meta.get("product") if isinstance(node, Node) else None


def product_nodes(graph: fx.Graph, kind: type[Product] = Product) -> list[Node]:
    return [node for node in graph.nodes if isinstance(product_of(node), kind)]


def add_product(anchor: Node, product: Product, x: Any, residual: Any = None) -> Node:
    """A node before `anchor`, whose result is described as that of `anchor` is."""
    node = call_before(anchor, type(product).step, x, residual, like=anchor)
    node.meta["product"] = product
    return node


def find_products(graph: fx.Graph, weights: Weights) -> None:
    for node in list(graph.nodes):
        read = _READERS.get(name_of(node))
        if not (read and node.args and suits_kernels(node, node.args[0])):
            continue
        if weights.known(node.args[1:], dict(node.kwargs)) and (product := read(node, weights)):
            replace(node, add_product(node, product, node.args[0]))
            if pattern := getattr(product.weight, "pattern", product.pattern):
                weights.indices |= {id(pattern.crow), id(pattern.col)}


def _reads_residual_last(node: Node) -> bool:
    """Whether the residual is a product's own result, which only earlier products have read."""
    x, residual = node.args
    if not isinstance(residual, Node) or residual is x or not product_of(residual):
        return False
    return all(user is node or (product_of(user) and user < node) for user in residual.users)


def lower_products(graph: fx.Graph) -> None:
    for node in product_nodes(graph, Int8Convolution):
        product_of(node).in_place = _reads_residual_last(node)  # which saves a third of its memory traffic
    for node in product_nodes(graph):
        node.target = product_of(node).step()


def _pattern(crow: Tensor | None, col: Any, columns: int, block: Any = None) -> Pattern | None:
    return None if crow is None else Pattern(crow, col, (len(crow) - 1, columns), checked_block(block))


def _columns(node: Node, geometry: Sequence[Any] = ()) -> Any:
    """Of the weight, seen as a matrix. The layer has checked the input's width, so that never varies."""
    width = value_of(node.args[0]).traced_shape[1 if geometry else -1]
    if width is None:
        return None
    return width // geometry[4] * geometry[0][0] * geometry[0][1] if geometry else width


def _int8_linear(node: Node, weights: Weights) -> Product | None:
    values, crow, col, scales, input_scales, bias, *epilogue = weights.values(*node.args[1:])
    if any(each not in (None, 0) for each in epilogue) or (columns := _columns(node)) is None:
        return None
    return Int8Linear(Int8Weight(values, scales, _pattern(crow, col, columns), input_scales), bias)


def _int8_convolution(node: Node, weights: Weights) -> Product | None:
    values, crow, col, scales, bias, activation, residual, *geometry = weights.values(*node.args[1:])
    if activation or residual is not None or (columns := _columns(node, geometry)) is None:
        return None
    return Int8Convolution(Int8Weight(values, scales, _pattern(crow, col, columns)), bias, geometry)


def _sparse_linear(node: Node, weights: Weights) -> Product | None:
    values, bias, crow, col, columns, *block, transposed = weights.values(*node.args[1:])
    return None if transposed else SparseLinear(values, bias, (), _pattern(crow, col, columns, block))


def _sparse_convolution(node: Node, weights: Weights) -> Product | None:
    values, bias, crow, col, *geometry = weights.values(*node.args[1:])
    columns = _columns(node, geometry)
    return (
        None if columns is None else SparseConvolution(values, bias, geometry, _pattern(crow, col, columns))
    )


def _dense_linear(node: Node, weights: Weights) -> Product | None:
    weight, bias = weights.values(*arguments_of(node, "input", "weight", "bias")[1:])
    return (
        DenseLinear(weight, bias) if _is_plain(weight, 2) and (bias is None or _is_plain(bias, 1)) else None
    )


def _dense_convolution(node: Node, weights: Weights) -> Product | None:
    given = arguments_of(node, "input", "weight", "bias", stride=1, padding=0, dilation=1, groups=1)
    weight, bias, *geometry = weights.values(*given[1:])
    return DenseConvolution(weight, bias, (weight.shape[2:], *geometry)) if _is_plain(weight, 4) else None


def _is_plain(tensor: Tensor, dimensions: int) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dim() == dimensions
        and tensor.layout is torch.strided
    )


_READERS = {
    "sparsecl::int8_linear": _int8_linear,
    "sparsecl::int8_convolution": _int8_convolution,
    "sparsecl::sparse_product": _sparse_linear,
    "sparsecl::sparse_convolution": _sparse_convolution,
    "linear": _dense_linear,
    "conv2d": _dense_convolution,
}
