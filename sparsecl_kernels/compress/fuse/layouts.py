"""Frees a graph from its tensors' memory layouts, so that the kernels may keep the ones that suit them."""

import operator
from typing import Any

from torch import Tensor, fx

from .graph import call_before, is_opaque, may_write, name_of, only_user, replace, value_of
from .products import Int8Convolution, product_nodes

# Whether these copy depends on the layout, once `view` has become `reshape`.
_VIEW_OR_COPY = frozenset(["view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"])
_READ_LAYOUT = frozenset(
    ["as_strided", "as_strided_", "stride", "storage_offset", "is_contiguous", "data_ptr", "resize_", "set_"]
)


def relax_layouts(graph: fx.Graph) -> bool:
    """Returns whether any tensor may now have any strides. Contiguous outputs stay so."""
    if not _is_blind_to_layout(graph):
        return False
    for node in graph.nodes:
        if node.op == "call_method" and node.target in ("view", "view_as"):
            node.target = node.target.replace("view", "reshape")
    (output,) = graph.find_nodes(op="output")
    for node in output.all_input_nodes:
        if (value := value_of(node)) and value.is_contiguous:
            output.replace_input_with(node, call_before(output, _contiguous, node, like=node))
    for node in product_nodes(graph, Int8Convolution):
        if name_of(user := only_user(node)) == "contiguous" and user:
            node.meta["value"] = value_of(user)
            replace(user, node)
    return True


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _is_blind_to_layout(graph: fx.Graph) -> bool:
    """A layout shows only to a few calls, and to a write that reaches a tensor through its view."""
    viewed: set[int] = set()
    for node in graph.nodes:
        name, source = name_of(node), node.args[0] if node.args else None
        if is_opaque(node) or name in _READ_LAYOUT:
            return False
        if name == "view" and value_of(node).dtype != value_of(source).dtype:
            return False
        if name in _VIEW_OR_COPY and not _is_private(source):
            viewed |= {value.memory for value in (value_of(node), value_of(source)) if value}
        if may_write(node):
            target = value_of(node.kwargs.get("out", source))
            if target is None or target.memory in viewed:
                return False
    return True


def _is_private(node: Any) -> bool:
    """Whether its one user is all that can reach its memory."""
    if value_of(node) is None or node.op == "placeholder" or only_user(node) is None:
        return False
    sources = [(each, value_of(each)) for each in node.all_input_nodes]
    if node.target is operator.getitem and sources[0][1] is None:  # one of several views
        return False
    return all(
        _is_private(each) for each, value in sources if value and value.memory == value_of(node).memory
    )
