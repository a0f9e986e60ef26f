"""Small networks with coupled channels, from `(batch, 2, height, width)` to 3 classes."""

import pytest
import torch
from torch import nn
from torch.nn import functional


def normalised(inputs, outputs, kernel=3, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """In torchvision's manner: one ReLU is used twice, and it and the sum work in place."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = normalised(inputs, outputs, 3, stride), normalised(outputs, outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = normalised(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.maxpool = normalised(2, 12), nn.MaxPool2d(3, 1, 1)
        self.blocks = nn.Sequential(Block(12, 12, 1), Block(12, 16, 2), Block(16, 16, 1))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 3)

    def forward(self, x):
        x = self.blocks(self.maxpool(functional.relu(self.stem(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


class Branching(nn.Module):
    """Concatenates, and normalises afterwards, as a DenseNet does."""

    def __init__(self):
        super().__init__()
        self.stem, self.grow = normalised(2, 12), nn.Conv2d(12, 14, 3, padding=1)
        self.norm, self.mix, self.fc = nn.BatchNorm2d(26), normalised(26, 16, 1), nn.Linear(16 * 4, 3)

    def forward(self, x, scale=None):
        x = self.stem(x if scale is None else x * scale).relu()
        x = self.norm(torch.cat([x, self.grow(x)], dim=1))
        x = functional.adaptive_avg_pool2d(self.mix(functional.gelu(x)).relu(), 2)
        return self.fc(x.view(x.size(0), -1))


class Inverted(nn.Module):
    """A depthwise convolution with squeeze and excitation, as in MobileNet."""

    def __init__(self):
        super().__init__()
        self.expand, self.depthwise, self.act = normalised(2, 16), normalised(16, 16, groups=16), nn.PReLU(16)
        self.excite = nn.Sequential(nn.Conv2d(16, 12, 1), nn.SiLU(), nn.Conv2d(12, 16, 1), nn.Sigmoid())
        self.project, self.fc = normalised(16, 14, 1), nn.Linear(14, 3)

    def forward(self, x):
        x = self.act(self.depthwise(self.expand(x).relu()))
        x = x * self.excite(x.mean((2, 3), keepdim=True))
        return self.fc(self.project(x).relu().mean([2, 3]))


def hugging_face_resnet(layer_type="basic"):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 16, "hidden_sizes": [48, 64], "depths": [1, 2]}
    config = transformers.ResNetConfig(num_channels=2, layer_type=layer_type, num_labels=3, **sizes)
    return transformers.ResNetForImageClassification(config)
