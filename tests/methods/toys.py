"""Small permuted tasks, and networks that learn them in a moment."""

import torch
from torch import nn

from sparsecl_kernels.methods import ScoreTrainer, SupSup, warm_then_fall
from sparsecl_kernels.nn import SupermaskLinear

CLASSES, WIDTH = 3, 64
RATES = warm_then_fall(60, 1e-2)


def sample(task, count=32):
    centres = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(task))
    labels = torch.randint(CLASSES, (count,))
    return centres[labels] + 0.3 * torch.randn(count, WIDTH), labels


def batches(task, steps):
    return (sample(task) for _ in range(steps))


def perceptron(outputs=20, **options):
    return nn.Sequential(
        SupermaskLinear(WIDTH, 48, **options), nn.ReLU(), SupermaskLinear(48, outputs, **options)
    )


def trained(model, tasks):
    supsup = SupSup(model, CLASSES)
    for task in range(tasks):
        supsup.begin_task()
        ScoreTrainer(supsup).fit(batches(task, len(RATES)), RATES)
        assert supsup.end_task() == task
    return supsup
