"""Small models, and pruning done in plain PyTorch."""

# ruff: noqa: C408

import copy

import pytest
import torch
from torch import nn

from sparsecl_kernels.nn.masked import MaskedLayer
from sparsecl_kernels.nn.sparse import SparseLayer


def mlp():
    return nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 10, bias=False))


def convnet():
    return nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(6),
        nn.Conv2d(6, 8, (3, 2), padding="same", dilation=2, groups=2, bias=False),
        nn.Flatten(),
        nn.Linear(200, 5),
    )


def swapped(model):
    """The names of the sparse and masked layers."""
    return [name for name, layer in model.named_modules() if isinstance(layer, SparseLayer | MaskedLayer)]


def largest(weight, density):
    order = weight.detach().abs().flatten().argsort(descending=True, stable=True)
    return (order.argsort() < round(density * weight.numel())).view(weight.shape)


def pruned_copy(model, density, names=None):
    """A dense copy with all but the largest weights of the named layers zeroed; by default, of all."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name in names if names is not None else isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.data *= largest(layer.weight, density)
    return model


def tokens():
    return {"input_ids": torch.arange(14).view(2, 7) * 3 % 50}


# The class, the settings of a tiny one, and its inputs.
HUGGING_FACE = {
    "distilbert": (
        "DistilBertForMaskedLM",
        dict(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=24),
        tokens,
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0),
        tokens,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        dict(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2),
        lambda: tokens() | {"decoder_input_ids": tokens()["input_ids"][:, :4]},
    ),
    "resnet": (
        "ResNetForImageClassification",
        dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        lambda: {"pixel_values": torch.linspace(0, 500, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)},
    ),
}


def hugging_face(name):
    """A function that builds a tiny random model, and its inputs."""
    class_name, settings, inputs = HUGGING_FACE[name]
    kind = getattr(pytest.importorskip("transformers"), class_name)
    return lambda: kind(kind.config_class(**settings)).eval(), inputs()
