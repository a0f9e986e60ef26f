"""On a GPU, a sparse layer's weight is kept in the form that is fastest at each batch."""

from torch import fx

from ...ops.sparse import frozen_product
from ...runtime.backend import backend_module
from .graph import call_before, name_of, replace
from .weights import Weights


def freeze_gpu_products(graph: fx.Graph, weights: Weights) -> None:
    for node in list(graph.nodes):
        if name_of(node) == "sparsecl::sparse_product" and weights.known(node.args[1:]):
            *operands, transposed = weights.values(*node.args[1:])
            if not transposed and backend_module(operands[0]) == "gpu":
                product = weights.derived(frozen_product, operands, *operands)
                replace(node, call_before(node, product, node.args[0], like=node))
