"""Learns MNIST with a hidden layer of a million units, of which each image touches only those that fire."""

import argparse
import time
from pathlib import Path

import torch

import sparsecl_kernels as sk
from sparsecl_kernels.experiments.public_data import load_public

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="the folder of MNIST's files; without it they are downloaded")
parser.add_argument("--width", type=int, default=1 << 20)
parser.add_argument("--fan-out", type=int, default=8192)
parser.add_argument("--k", type=int, default=1024)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch", type=int, default=128)
arguments = parser.parse_args()
torch.manual_seed(0)
mnist = load_public("mnist", arguments.data)

hidden = sk.nn.WideLinear(784, arguments.width, fan_out=arguments.fan_out, k=arguments.k, trainable=True)
readout = sk.nn.WinnersLinear(arguments.width, 10, bias=False, sparse_grad=True)
torch.nn.init.zeros_(readout.weight)


def classify(images):
    pixels = sk.functional.select_winners(images.flatten(1) / 255, 256)  # the rest are almost all blank
    return readout(hidden(pixels))


optimizers = [
    torch.optim.Adam(hidden.parameters(), 1e-3, fused=True),
    torch.optim.SparseAdam(readout.parameters(), 3e-2),
]
steps = arguments.epochs * -(-len(mnist.train) // arguments.batch)
schedules = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, steps) for each in optimizers]
start = time.perf_counter()
for epoch in range(1, arguments.epochs + 1):
    for rows in torch.randperm(len(mnist.train)).split(arguments.batch):
        batch = mnist.train[rows]
        torch.nn.functional.cross_entropy(classify(batch.images), batch.labels).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        guesses = torch.cat([classify(images).argmax(1) for images in mnist.test.images.split(1000)])
    accuracy = (guesses == mnist.test.labels).float().mean()
    print(f"epoch {epoch}, {time.perf_counter() - start:.0f} s: test accuracy {accuracy:.4f}")
