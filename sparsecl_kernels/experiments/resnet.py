"""Residual networks for small images (He et al., 2016)."""

from torch import Tensor, nn

_FOUR_STAGES = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}  # blocks by stage


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_normalised(inputs, outputs, 3, stride), nn.ReLU(), *_normalised(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*_normalised(inputs, outputs, 1, stride) if stride > 1 else ())
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.residual(x) + self.shortcut(x))


def resnet(depth: int, width: int | None, channels: int, classes: int) -> nn.Sequential:
    """Depths 10, 18 and 34 have four stages, from a width of 64. Depths 6n + 2 have three, from 16.

    The stem is one 3x3 convolution, and each later stage halves the image and doubles the width.
    """
    if depth not in _FOUR_STAGES and (depth < 8 or depth % 6 != 2):
        raise ValueError(f"a ResNet's depth must be 10, 18, 34, or 6n + 2 as in 8, 14 and 20; got {depth}")
    stages = _FOUR_STAGES.get(depth) or (depth // 6,) * 3
    inputs = width = width or (64 if depth in _FOUR_STAGES else 16)
    model = nn.Sequential(*_normalised(channels, width, 3, 1), nn.ReLU())
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            model.append(BasicBlock(inputs, width << stage, 2 if stage and not block else 1))
            inputs = width << stage
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)])


def _normalised(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(outputs)]
