"""Sparse activations: the sparse CNN of Ahmad and Scheinkman (2019), and k-WTA (Xiao et al., 2020)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...nn.convolution import SparseConv2d
from ...nn.k_winners import KWinners, KWinners2d
from ...nn.sparse import SparseLinear
from ...ops.selection import k_winners
from ...runtime.checks import check_batch, check_integer, check_module, checked_list
from ...surgery.swap import replace
from .ranking import Model, checked_density

_KERNEL = 5


def sparse_cnn(
    image_shape: Sequence[int] = (1, 28, 28),
    classes: int = 10,
    *,
    channels: Sequence[int] = (30,),
    hidden: Sequence[int] = (150,),
    conv_density: float = 0.8,
    linear_density: float = 0.3,
    percent_on: float = 0.1,
    boost_strength: float = 1.4,
) -> nn.Sequential:
    """5x5 convolutions with pooling, then linear layers, all with fixed sparse weights and boosted k-winners.

    The last layer is dense. Apply `update_boost_strength` to the model once an epoch.
    """
    if len(sides := checked_list("image_shape", image_shape)) != 3:
        raise ValueError(f"image_shape must be (channels, height, width); got {image_shape}")
    inputs, height, width = (check_integer("each side of image_shape", side, 1) for side in sides)
    model = nn.Sequential()
    for outputs in checked_list("channels", channels):
        height, width = ((size - _KERNEL + 1) // 2 for size in (height, width))
        if min(height, width) < 1:
            raise ValueError(f"images of {tuple(image_shape)} are too small for {len(channels)} convolutions")
        model.append(SparseConv2d(inputs, outputs, _KERNEL, density=conv_density)).append(nn.MaxPool2d(2))
        model.append(KWinners2d(outputs, percent_on, 1.0, boost_strength))
        inputs = outputs
    model.append(nn.Flatten())
    inputs *= height * width
    for outputs in checked_list("hidden", hidden):
        model.append(SparseLinear(inputs, outputs, density=linear_density))
        model.append(KWinners(outputs, percent_on, 1.0, boost_strength))
        inputs = outputs
    return model.append(nn.Linear(inputs, check_integer("classes", classes, 1)))


class KWTA(nn.Module):
    """Keeps the largest `floor(density * n)` of each sample's n values, and at least one."""

    def __init__(self, density: float) -> None:
        super().__init__()
        self.density = checked_density(density)

    def forward(self, x: Tensor) -> Tensor:
        """Keeps the shape `(batch, ...)`."""
        check_batch("x", x)
        samples = x.flatten(1)
        return k_winners(samples, max(1, int(self.density * samples.shape[1] + 1e-9))).view(x.shape)

    def extra_repr(self) -> str:
        return f"density={self.density}"


def k_wta_(model: Model, density: float = 0.1) -> Model:
    """Swaps each `nn.ReLU` for a `KWTA`, in place.

    Gradient attacks then do worse, but only because the gradients mislead them: this is no defence.
    """
    check_module("model", model)
    relus = [module for module in model.modules() if isinstance(module, nn.ReLU) and module is not model]
    if not relus:
        raise ValueError("model must hold an nn.ReLU module")
    replace(model, {relu: KWTA(density).train(relu.training) for relu in relus})
    return model
