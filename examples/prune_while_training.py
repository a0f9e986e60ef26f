"""Prunes a network gradually while it trains, on a cubic schedule, and ends with sparse layers."""

import argparse

import torch
from torch import nn

import sparsecl_kernels as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--density", type=float, default=0.1)
arguments = parser.parse_args()

torch.manual_seed(0)
centres = torch.randn(10, 64)


def draw_batch(size):
    """Ten noisy clusters stand in for your data."""
    labels = torch.randint(10, (size,))
    return centres[labels] + 1.5 * torch.randn(size, 64), labels


width = arguments.width
model = nn.Sequential(
    nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

for step in range(arguments.steps):
    if step % 10 == 0:
        still_to_go = max(0, 1 - step / (0.7 * arguments.steps))
        density = arguments.density + (1 - arguments.density) * still_to_go**3
        sk.sparsify_(model, density, to="masked")  # the optimiser carries on
    x, labels = draw_batch(128)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()

sk.sparsify_(model, arguments.density)  # drops the masked weights for good
print(model)
x, labels = draw_batch(2000)
print(f"accuracy {(model(x).argmax(1) == labels).float().mean():.3f}")
