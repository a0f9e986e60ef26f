"""Checkpoints of format version 1, which every later release must open, and the models that they fill.

`python -m tests.robustness.goldens` writes the files of new entries. Never replace one: if a test
of these fails, users' files have stopped loading.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import TensorDataset

import sparsecl_kernels as sk

FOLDER = Path(__file__).parent / "version-1"
ROWS, IMAGES = (2, 9), (1, 2, 4, 5)


def inputs(shape):
    """By a formula, since torch's random numbers may change."""
    return (torch.arange(math.prod(shape), dtype=torch.float64) * 1.7 + 1).sin().float().view(shape)


def plainly(model, x):
    return model(x).to_dense()


class Golden(NamedTuple):
    """`build` makes the model to load into. `use` brought the saved one to its state."""

    build: Callable[[], nn.Module]
    use: Callable[[nn.Module], object] = lambda model: None
    run: Callable[[nn.Module, torch.Tensor], torch.Tensor] = plainly
    shape: tuple[int, ...] = ROWS

    def outputs(self, model):
        with torch.no_grad():
            return self.run(model.eval(), inputs(self.shape)).flatten().double()


def linear():
    return nn.Sequential(nn.Linear(9, 5))


def convolution():
    return nn.Sequential(nn.Conv2d(2, 3, (3, 2), padding=(0, 1)))


def convolution_1d():
    return nn.Sequential(nn.Conv1d(2, 3, 3, padding=1))


def tied():
    model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 3))
    model[1].weight = model[0].weight
    return model


def in_blocks(model):
    model[0] = sk.nn.SparseLinear(9, 5, density=0.4, block=(2, 2))


def scatter_parameters(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)


def from_winners(model, x):
    return plainly(model, sk.functional.select_winners(x, 4))


def masked_at_random(layer):
    layer.set_mask(torch.rand(layer.mask.shape) < 0.7)


def given_weights(model):
    model.load_state_dict(
        sk.nn.SupermaskLinear.from_dense(nn.Linear(9, 5), density=0.5).freeze().state_dict()
    )


def supsup():
    layers = sk.nn.SupermaskLinear(9, 6), nn.BatchNorm1d(6), nn.ReLU(), sk.nn.SupermaskLinear(6, 4)
    return sk.methods.SupSup(nn.Sequential(*layers), 2)


def piggyback_with_heads():
    heads = sk.nn.SparseLinear(6, 5, density=0.5), sk.nn.MaskedLinear(5, 4)
    return sk.methods.SupSup(sk.methods.piggyback_(nn.Sequential(nn.Linear(9, 6))).extend(heads), 2)


def two_masks(model):
    for _ in range(2):
        model.begin_task()
        model(torch.randn(8, 9))
        model.end_task()


def each_task(model, x):
    return torch.cat([model(x, task) for task in range(model.num_tasks)])


def examples():
    return TensorDataset(x := torch.randn(16, 9), (x[:, 0] > 0).long())


def two_tasks(model):
    for _ in range(2):
        model.learn(examples(), examples(), lr=0.1)


def continual(name, layer=nn.Linear, **options):
    def build():
        return getattr(sk.methods, name)(nn.Sequential(layer(9, 6), nn.ReLU()), nn.Linear(6, 2), **options)

    return Golden(build, two_tasks, each_task)


def with_penalty(model, x):
    """Importances and anchors reach no output, so the weights are moved away from them."""
    out = each_task(model, x)
    for parameter in model.model.parameters():
        parameter.add_(0.5)
    return torch.cat([out.flatten(), model.penalty()[None]])


def dendritic(inputs, outputs):
    return sk.nn.DendriticLinear(inputs, outputs, segments=2, context_features=9)


def spread(layer, x):
    return torch.cat([layer(x).flatten(), *(rho.flatten() for _, rho in layer.posteriors())])


def temporal_memory():
    rules = {"activation_threshold": 1, "matching_threshold": 1, "new_synapses": 2, "initial": 0.6}
    return sk.methods.TemporalMemory(9, 2, segments=12, synapses=2, **rules)


def one_sequence(memory):
    memory(inputs(ROWS) > 0)
    memory.reset()


GOLDENS = {
    "SparseLinear": Golden(linear, lambda model: sk.sparsify_(model, 0.4)),
    "SparseLinear-blocks": Golden(linear, in_blocks),
    "SparseLinear-bfloat16": Golden(
        linear, lambda model: sk.sparsify_(model.bfloat16(), 0.4), lambda model, x: model.float()(x)
    ),
    "SparseLinear-ties": Golden(
        tied, lambda model: sk.sparsify_(model, 0.4, filter_fn=lambda _, name: name == "2")
    ),
    "MaskedLinear": Golden(linear, lambda model: sk.sparsify_(model, 0.4, to="masked")),
    "SparseConv2d": Golden(convolution, lambda model: sk.sparsify_(model, 0.4), shape=IMAGES),
    "SparseConv1d": Golden(convolution_1d, lambda model: sk.sparsify_(model, 0.4), shape=IMAGES[:3]),
    "MaskedConv1d": Golden(
        convolution_1d, lambda model: sk.sparsify_(model, 0.4, to="masked"), shape=IMAGES[:3]
    ),
    "MaskedConv2d": Golden(convolution, lambda model: sk.sparsify_(model, 0.4, to="masked"), shape=IMAGES),
    "KWinners": Golden(lambda: sk.nn.KWinners(9, 0.3, boost_strength=9), lambda layer: layer(inputs(ROWS))),
    "KWinners2d": Golden(
        lambda: sk.nn.KWinners2d(2, 0.25, boost_strength=9),
        lambda layer: layer(torch.arange(40.0).view(IMAGES)),
        shape=IMAGES,
    ),
    "L0Linear": Golden(lambda: sk.nn.L0Linear(9, 5), scatter_parameters),
    "L0Linear-weight": Golden(lambda: sk.nn.L0Linear(9, 5, gates="weight"), scatter_parameters),
    "L0Conv2d": Golden(lambda: sk.nn.L0Conv2d(2, 3, 3), scatter_parameters, shape=IMAGES),
    "SupermaskLinear": Golden(lambda: sk.nn.SupermaskLinear(9, 5)),
    "SupermaskLinear-frozen": Golden(lambda: sk.nn.SupermaskLinear(9, 33), lambda layer: layer.freeze()),
    "SupermaskLinear-given": Golden(lambda: sk.nn.SupermaskLinear(9, 5), given_weights),
    "SupermaskConv2d": Golden(lambda: sk.nn.SupermaskConv2d(2, 3, 3, density=0.5), shape=IMAGES),
    "TopKLinear": Golden(lambda: sk.nn.TopKLinear(9, 5, k=2)),
    "BatchTopKLinear": Golden(
        lambda: sk.nn.BatchTopKLinear(9, 5, k=2), lambda layer: layer(inputs(ROWS) / 3)
    ),
    "JumpReLULinear": Golden(lambda: sk.nn.JumpReLULinear(9, 5), scatter_parameters),
    "WinnersLinear": Golden(lambda: sk.nn.WinnersLinear(9, 5), run=from_winners),
    "WideLinear": Golden(lambda: sk.nn.WideLinear(9, 17, fan_out=5), masked_at_random, from_winners),
    "WideLinear-trainable": Golden(
        lambda: sk.nn.WideLinear(9, 17, fan_out=5, trainable=True), scatter_parameters, from_winners
    ),
    "BayesianConv2d": Golden(lambda: sk.nn.BayesianConv2d(2, 3, 3), run=spread, shape=IMAGES),
    "BayesianLinear": Golden(lambda: sk.nn.BayesianLinear(9, 3), run=spread),
    "DendriticLinear": Golden(lambda: dendritic(9, 5), run=lambda layer, x: layer(x, x)),
    "SupSup": Golden(supsup, two_masks, each_task),
    "SupSup-heads": Golden(piggyback_with_heads, two_masks, each_task),
    "EWC": continual("EWC", strength=1000)._replace(run=with_penalty),
    "CLNP": continual("CLNP", recruits=3),
    "UCB": continual("UCB", sk.nn.BayesianLinear),
    "UCBPrune": continual("UCBPrune", sk.nn.BayesianLinear),
    "Dendrites": continual("Dendrites", dendritic),
    "OnlineClassifier": Golden(
        lambda: sk.methods.OML(linear(), nn.Linear(5, 3)).online(2), lambda model: model.learn(examples())
    ),
    "TemporalMemory": Golden(temporal_memory, one_sequence, lambda memory, x: memory(x > 0)),
}
