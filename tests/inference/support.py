import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.compress.fuse.products import product_nodes, product_of


class Custom(nn.Module):
    """Named layers, and a function of the module and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@torch.no_grad()
def shaken(model):
    """In evaluation mode, with norms that are no identity."""
    for module in model.modules():
        if "Norm" in type(module).__name__:
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model.eval()


def quantized(model):
    return sk.quantize_(sk.sparsify_(shaken(model), 0.4))


def error(got, expected):
    assert got.shape == expected.shape
    return float((got - expected).detach().norm() / expected.detach().norm())


def products(graph):
    return [product_of(node) for node in product_nodes(graph)]


def calls(graph):
    """The names of what the graph runs besides its products."""
    others = [node for node in graph.nodes if node.op.startswith("call") and not product_of(node)]
    return [getattr(node.target, "__name__", node.target) for node in others]
