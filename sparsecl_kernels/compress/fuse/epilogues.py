"""Moves the batch norm, the residual and the activation that follow a product into it."""

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from ...ops.epilogue import ACTIVATIONS
from .graph import (
    arguments_of,
    can_wait,
    may_write,
    name_of,
    only_user,
    replace,
    run,
    suits_kernels,
    value_of,
)
from .products import Product, product_nodes, product_of
from .weights import Weights

_ELEMENTWISE = frozenset(
    {"add", "iadd", "sub", "mul", "imul", "div", "truediv", "itruediv", "pow", "square", "neg"}
    | {"exp", "erf", "tanh", "sigmoid", "clamp", "clamp_min"}
    | {"relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "gelu", "silu"}
)
_LONGEST_FORMULA = 12


def absorb(node: Node, last: Node, *between: Node) -> None:
    """`node` now computes `last`, and takes its place."""
    last.prepend(node)
    node.meta["value"] = value_of(last)
    replace(last, node, *between)


def fuse_epilogues(graph: fx.Graph, weights: Weights) -> None:
    for node in product_nodes(graph):
        _fold_batch_norm(node, weights)
    for node in product_nodes(graph):
        _take_residual(node)
        _take_activation(node)


def _fold_batch_norm(node: Node, weights: Weights) -> None:
    product, user = product_of(node), only_user(node)
    if user is None or user.target is not functional.batch_norm or not can_wait(node, user):
        return
    names = "input", "running_mean", "running_var", "weight", "bias"
    _, *tensors, training, _, eps = arguments_of(user, *names, training=False, momentum=0.1, eps=1e-5)
    outputs_are_channels = len(value_of(node).shape) == (4 if product.geometry else 2)
    if not training and outputs_are_channels and weights.known(tensors, eps):
        norm = weights.values(*tensors, eps)
        sources = getattr(product.weight, "scales", product.weight), product.bias, *norm
        product.weight, product.bias = weights.derived(_folded, sources, product, *norm)
        absorb(node, user)


def _folded(
    product: Product, mean: Tensor, variance: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float
) -> tuple[object, Tensor]:
    gains = (variance + eps).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if product.bias is None else product.bias) - mean) * gains
    return product.scaled_weight(gains), bias if shift is None else bias + shift


def _take_residual(node: Node) -> None:
    user = only_user(node)
    if user is None or name_of(user) not in ("add", "add_", "iadd") or len(user.args) != 2 or user.kwargs:
        return
    other = user.args[user.args[0] is node]
    if other is node or not suits_kernels(other, user) or (may_write(user) and user.args[0] is other):
        return
    ours, total = value_of(node), value_of(user)
    if ours.shape == value_of(other).shape and ours.strides == total.strides and can_wait(node, user):
        node.update_arg(1, other)
        absorb(node, user)


def _take_activation(node: Node) -> None:
    """An activation is known by its values, so it may be a module, a function or a formula written out."""
    formula = [node]
    while len(formula) <= _LONGEST_FORMULA:
        users = {user for member in formula for user in member.users if user not in formula}
        ready = [user for user in users if _is_elementwise_in(user, formula)]
        if not ready:
            break
        formula.append(min(ready))  # nodes compare by their place in the graph
    while len(formula) > 1:
        *inner, last = formula
        is_closed = all(user in formula for member in inner for user in member.users)
        if is_closed and can_wait(node, last, *inner) and (name := _activation_of(formula)):
            product_of(node).activation = name
            return absorb(node, last, *inner[1:])
        formula.pop()


def _is_elementwise_in(node: Node, formula: list[Node]) -> bool:
    known = name_of(node).removesuffix("_") in _ELEMENTWISE and suits_kernels(node)
    return known and all(each in formula for each in node.all_input_nodes)


def _activation_of(formula: list[Node]) -> str | None:
    """Compares over the whole range of float32, closely enough to tell GELU from its approximations."""
    far = torch.logspace(-6, 37, 87, dtype=torch.float64, device="cpu")
    probe = torch.cat([torch.linspace(-12, 12, 769, dtype=torch.float64, device="cpu"), far, -far])
    values = {formula[0]: probe.clone()}
    for node in formula[1:]:
        values[node] = run(node, values.__getitem__)
    for name, activation in ACTIVATIONS.items():
        if name and torch.allclose(values[formula[-1]], activation(probe), rtol=1e-5, atol=1e-6):
            return name
    return None
