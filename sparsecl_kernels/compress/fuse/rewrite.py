"""The passes over a captured graph, in their order."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .attention import fuse_attention
from .blocks import join_feed_forwards, stack_projections
from .epilogues import fuse_epilogues
from .gpu_products import freeze_gpu_products
from .hoisting import hoist_size_work
from .images import run_images_singly
from .layouts import relax_layouts
from .norms import fuse_norms
from .products import find_products, lower_products
from .tidying import check_weights_once, drop_identities, drop_unused, forget_written_weights, skip_dispatcher
from .tokens import skip_unread_tokens
from .weights import Weights


def rewrite(graph: fx.Graph, weights: Weights, root: fx.GraphModule) -> Callable[..., Any]:
    """A function of the graph's inputs. `root` holds the attributes that the graph names."""
    drop_identities(graph)
    forget_written_weights(graph, weights)
    check_weights_once(graph, weights)
    drop_unused(graph)
    find_products(graph, weights)
    any_layout = relax_layouts(graph)
    fuse_epilogues(graph, weights)
    join_feed_forwards(graph, weights)
    if any_layout:
        stack_projections(graph, weights)
        fuse_attention(graph)
    fuse_norms(graph, weights)
    if any_layout:
        skip_unread_tokens(graph)
        drop_unused(graph)
        hoist_size_work(graph, weights)
    lower_products(graph)
    if any_layout:
        run_images_singly(graph)
    freeze_gpu_products(graph, weights)
    skip_dispatcher(graph)
    return fx.GraphModule(root, graph).forward
