"""A good call of each name in `sk.methods`."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels import methods as M

from .calls import Call, built, call, flags, mlp, rows


def labels():
    return torch.tensor([0, 1, 2])


def loader():
    return DataLoader(TensorDataset(rows(), labels()), 2)


def bayesian():
    return nn.Sequential(sk.nn.BayesianLinear(6, 4))


def perceptron():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())


def supermasks():
    return nn.Sequential(sk.nn.SupermaskLinear(6, 8), nn.ReLU(), sk.nn.SupermaskLinear(8, 5))


def finished():
    model = M.SupSup(supermasks(), 3)
    for _ in range(2):
        model.begin_task()
        model.end_task()
    return model


def snipping():
    return call(M.snip_, model=(model := perceptron()), density=0.5, loss=model(rows()).square().sum())


def masks():
    return [sk.BitMask.from_bool(flags(4, 6))]


def continual(name, make=perceptron, **arguments):
    return lambda: Call(getattr(M, name), {"model": make(), "head": nn.Linear(8, 3), **arguments})


def on_a_model(name, make=mlp, **arguments):
    return lambda: Call(getattr(M, name), {"model": make(), **arguments})


_ANCHORED = {"decay": 1.0, "anchors": "latest", "damping": 0.1}
_BAYESIAN = {"samples": 1, "divergence_weight": 0.1}

METHOD_CALLS = {
    "SupSup": on_a_model("SupSup", supermasks, num_classes=3),
    "SupSup.forward": lambda: call(finished().forward, x=rows(), task=1),
    "SupSup.forward-each": lambda: call(finished().forward, x=rows(), task=torch.tensor([0, 1, 0])),
    "SupSup.infer_task": lambda: call(finished().infer_task, x=rows(), gamma=0.5, mode="gamma"),
    "SupSup.export": lambda: call(finished().export, task=1),
    "SupSup.add_task": lambda: call((model := finished()).add_task, state=model.task_state(0)),
    "ScoreTrainer": on_a_model("ScoreTrainer", supermasks),
    "TaskStream": lambda: call(M.TaskStream, supsup=finished(), rates=[0.1, 0.1]),
    "warm_then_fall": lambda: call(M.warm_then_fall, steps=10),
    "edge_popup_": on_a_model("edge_popup_"),
    "piggyback_": on_a_model("piggyback_"),
    "DPF": on_a_model("DPF", density=0.5, steps=10),
    "RigL": on_a_model("RigL", lambda: M.erk_(mlp(), 0.5), steps=10),
    "SET": on_a_model("SET", lambda: M.erk_(mlp(), 0.5), steps=10),
    "erk_": on_a_model("erk_", density=0.5),
    "erk_densities": lambda: call(M.erk_densities, shapes=[(4, 6), (3, 4)], density=0.5),
    "cubic_density": lambda: call(M.cubic_density, step=3, steps=10, density=0.5),
    "EarlyBird": on_a_model("EarlyBird"),
    "mask_distance": lambda: call(M.mask_distance, first=masks(), second=masks()),
    "KWTA": lambda: call(M.KWTA, density=0.5),
    "KWTA.forward": lambda: call(M.KWTA(0.5).forward, x=rows()),
    "k_wta_": on_a_model("k_wta_"),
    "sparse_cnn": lambda: call(M.sparse_cnn, image_shape=(1, 8, 8), channels=(2,), hidden=(10,)),
    "pgd": lambda: call(partial(M.pgd, nn.Linear(6, 3), rows(), labels()), radius=0.1, steps=1),
    "with_pixel_noise": lambda: call(M.with_pixel_noise, x=rows(), share=0.5, value=1.0),
    "clamp_gates_": on_a_model("clamp_gates_", lambda: built("L0Linear")),
    "l0_": on_a_model("l0_"),
    "bayesian_": on_a_model("bayesian_"),
    "export_l0": on_a_model("export_l0", lambda: built("L0Linear")),
    "expected_flops": lambda: call(lambda model: M.expected_flops(model, rows()), model=built("L0Linear")),
    "layerwise_l0_penalty": on_a_model("layerwise_l0_penalty", lambda: built("L0Linear"), strengths=[0.1]),
    "RewindPoint": on_a_model("RewindPoint"),
    "prune_and_rewind_": on_a_model("prune_and_rewind_", density=0.5),
    "pruning_rounds": lambda: call(M.pruning_rounds, density=0.5, rounds=2),
    "retraining_rates": lambda: call(M.retraining_rates, rates=[0.1, 0.2], steps=1),
    "orthogonal_init_": on_a_model("orthogonal_init_"),
    "repair_isometry_": on_a_model("repair_isometry_", lambda: built("SparseLinear"), steps=1),
    "snip_": snipping,
    **{
        name: lambda name=name: call(getattr(M, name), model=perceptron(), data=loader())
        for name in ("gradient_norms", "gradient_second_moment", "gradient_variance", "gauss_newton_diagonal")
    },
    **{name: continual(name) for name in ("Continual", "Joint", "Replay", "Selfless", "CLNP")},
    "TaskFree": lambda: call(M.TaskFree, method=M.MAS(perceptron()), every=5),
    **{name: continual(name, **_ANCHORED) for name in ("EWC", "SI", "MAS")},
    **{name: continual(name, bayesian, **_BAYESIAN) for name in ("UCB", "UCBPrune")},
    "Dendrites": continual("Dendrites", lambda: sk.nn.DendriticLinear(6, 8, segments=2, context_features=6)),
    "Continual.learn": lambda: call(
        M.Continual(perceptron()).learn, data=TensorDataset(rows(), labels()), epochs=1.0
    ),
    "TemporalMemory": lambda: call(M.TemporalMemory, columns=6, segments=4),
    "TemporalMemory.forward": lambda: call(
        M.TemporalMemory(6, 2, segments=4, synapses=20).forward, input=flags(6)
    ),
    "MAML": on_a_model("MAML"),
    "Reptile": on_a_model("Reptile"),
    "OML": lambda: call(M.OML, representation=perceptron(), head=nn.Linear(8, 3)),
    "ANML": lambda: call(M.ANML, prediction=perceptron(), modulator=perceptron(), head=nn.Linear(8, 3)),
    "Episodes": lambda: call(
        M.Episodes,
        data=TensorDataset(torch.randn(40, 6), torch.arange(40) % 4),
        classes=2,
        shots=2,
        queries=2,
        remember=2,
    ),
}
