"""Takes a batch through a network's first convolutions an image at a time.

There, one image's activations fill the cache, and a batch's would go to memory and back at every layer.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx import Node

from ...runtime.buffers import recycled_empty
from .graph import call_before, can_wait, name_of, replace, suits_kernels, value_of
from .products import Int8Convolution, product_nodes, product_of

_LARGE_IMAGE = 1 << 18  # elements
_POOLS = ("max_pool2d", "avg_pool2d")


def run_images_singly(graph: fx.Graph) -> None:
    """Call it once the products have their steps."""
    first = next(iter(product_nodes(graph, Int8Convolution)), None)
    if first is None or value_of(first).shape[0] == 1:
        return
    source = first.all_input_nodes[0]
    stretch = _large_stretch(graph, source)
    if len(stretch) < 2 or not can_wait(stretch[0], stretch[-1]):
        return
    inner = fx.Graph()
    copies = {source: inner.placeholder("image")}
    for node in stretch:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    *earlier, last = stretch
    inner.output(copies[last])
    step = _singly(fx.GraphModule(torch.nn.Module(), inner).forward)
    replace(last, call_before(last, step, source, like=last), *earlier)


def _large_stretch(graph: fx.Graph, source: Node) -> list[Node]:
    """Nodes that treat each image alone, up to a small one. Only the last is read elsewhere."""
    reached, stretch, has_large = dict[Node, None](), list[Node](), False
    for node in graph.nodes:
        is_imagewise = isinstance(product_of(node), Int8Convolution) or name_of(node) in _POOLS
        reads_reached = all(each is source or each in reached for each in node.all_input_nodes)
        if not (is_imagewise and reads_reached and suits_kernels(node) and len(value_of(node).shape) == 4):
            continue
        is_large = math.prod(value_of(node).traced_shape[1:]) >= _LARGE_IMAGE
        has_large |= is_large
        is_cut = all(user is node or user in reached for each in reached for user in each.users)
        reached[node] = None
        if is_cut and has_large:
            stretch, has_large = list(reached), is_large
    return stretch


def _singly(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def image_by_image(images: Tensor) -> Tensor:
        if len(images) < 2:
            return run(images)
        _, channels, height, width = (first := run(images[:1])).shape
        out = recycled_empty(len(images), height, width, channels).permute(0, 3, 1, 2)
        out[:1] = first
        for at in range(1, len(images)):
            out[at : at + 1] = run(images[at : at + 1])
        return out

    return image_by_image
