"""Early-Bird, L0 and the converters on models whose channels are coupled."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels import methods
from sparsecl_kernels.methods.outputs import tensor_of
from sparsecl_kernels.methods.pruning.channels import find_channels

from .networks import Branching, Inverted, ResNet, hugging_face_resnet, normalised

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0))
TRACEABLE = {"resnet": ResNet, "branching": Branching, "inverted": Inverted}
MODELS = {
    **{name: (build, None) for name, build in TRACEABLE.items()},
    **{f"{name}, recorded": (build, X) for name, build in TRACEABLE.items()},
    "transformers": (hugging_face_resnet, {"pixel_values": X}),
    "transformers, bottleneck": (partial(hugging_face_resnet, "bottleneck"), (X,)),
}
each_model = pytest.mark.parametrize(("build", "example"), MODELS.values(), ids=MODELS)


def trained(model):
    for norm in norms_of(model).values():
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias, 0, 0.3)
    model.train()(X)
    return model.eval()


def norms_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.BatchNorm2d)}


def size_of(model):
    return sum(each.numel() for each in model.parameters())


@each_model
def test_the_groups_are_those_of_torch_pruning(build, example):
    torch_pruning = pytest.importorskip("torch_pruning")
    model = build().eval()
    names = {each: name for name, each in model.named_modules()}
    graph = torch_pruning.DependencyGraph().build_dependency(model, X, output_transform=tensor_of)
    channels = find_channels(model, example)
    for group in channels.removable:
        root = model.get_submodule(group.layers[0])
        sides = {True: set(), False: set()}
        for dependency, _ in graph.get_pruning_group(root, torch_pruning.prune_conv_out_channels, [0]):
            if dependency.target.module in names:
                sides[graph.is_out_channel_pruning_fn(dependency.handler)].add(
                    names[dependency.target.module]
                )
        assert sides[True] == {name for name, layout in channels.rows.items() if group in layout}
        assert sides[False] == set(channels.readers(group))
    assert len(channels.removable) == len(channels.groups) - 1


@each_model
def test_early_bird_removes_silent_channels_with_no_change_to_the_outputs(build, example):
    model = trained(build())
    for norm in norms_of(model).values():
        norm.weight.data[::2] = norm.bias.data[::2] = 0
    expected, widths = tensor_of(model(X)), [len(each.weight) for each in norms_of(model).values()]
    search = methods.EarlyBird(model, example=example)
    assert search.scales().keys() == norms_of(model).keys()
    search.prune()
    assert [2 * each.num_features for each in norms_of(model).values()] == widths
    assert_close(tensor_of(model(X)), expected)
    tensor_of(model.train()(X)).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_summed_channels_rank_by_their_mean_scale():
    model = trained(ResNet())
    for norm in norms_of(model).values():
        nn.init.ones_(norm.weight)
    model.stem[1].weight.data[:2] = torch.tensor([0.0, 0.7])
    model.blocks[0].second[1].weight.data[:2] = torch.tensor([-1.6, 0.7])
    methods.EarlyBird(model, 1 - 1 / 72).prune()
    assert model.stem[1].weight.tolist() == [0] + [1] * 10


@each_model
@pytest.mark.parametrize("gates", ["channel", "input", "output", "weight"])
def test_gates_go_in_and_come_out_with_no_change_to_the_outputs(build, example, gates):
    model = trained(build())
    expected, size = tensor_of(model(X)), size_of(model)
    methods.l0_(model, gates, droprate_init=0.3, example=example)
    assert_close(tensor_of(model(X)), expected, rtol=1e-4, atol=1e-4)
    for name, each in model.named_parameters():
        if name.endswith("log_alpha") and each.numel() > 3:
            nn.init.uniform_(each, -1, 3).data.view(-1)[::3] = -4
    exported = methods.export_l0(model, example)
    assert_close(tensor_of(exported(X)), tensor_of(model(X)), rtol=1e-4, atol=1e-4)
    if gates == "channel":
        assert size_of(exported) < 0.7 * size


@pytest.mark.parametrize("seed", range(8))
def test_the_export_is_exact_whichever_gates_are_closed(seed):
    torch.manual_seed(seed)
    model = trained(list(TRACEABLE.values())[seed % 3]()).double()
    methods.l0_(model, "output" if seed % 2 else "input")
    for layer in (each for each in model.modules() if hasattr(each, "log_alpha")):
        layer.log_alpha.data[1:].bernoulli_(0.4).mul_(8).sub_(4)
    assert_close(methods.export_l0(model)(X.double()), model(X.double()))


def test_shared_gates_survive_a_checkpoint(tmp_path):
    model = methods.l0_(ResNet()).eval()
    assert model.fc.log_alpha is model.blocks[2].first[0].log_alpha
    assert type(model.stem[0]) is nn.Conv2d
    sk.save(model, tmp_path / "model.safetensors")
    assert sk.load(methods.l0_(ResNet()), tmp_path / "model.safetensors").eval()(X).equal(model(X))


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.last = normalised(2, 8), normalised(8, 8), nn.Conv2d(8, 3, 1)
        self.function = function

    def forward(self, x):
        return self.last(self.second(self.function(self, self.first(x))))


def assigning(model, x):
    x[:, 0] = 1
    return x


MIXING = {
    "softmax": lambda model, x: x.softmax(1),
    "flip": lambda model, x: x.flip(1),
    "shuffle": lambda model, x: x.view(-1, 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8),
    "transpose": lambda model, x: x.transpose(1, 2),
    "slices": lambda model, x: torch.cat([x[:, 4:], x[:, :4]], 1),
    "mean": lambda model, x: x - x.mean(1, keepdim=True),
    "constant": lambda model, x: x * torch.arange(8.0)[:, None, None],
    "norm": lambda model, x: functional.group_norm(x, 2),
    "weight": lambda model, x: x + model.first[0].weight.sum(),
    "assignment": assigning,
}


@pytest.mark.parametrize("function", MIXING.values(), ids=MIXING)
@pytest.mark.parametrize("example", [None, X], ids=["traced", "recorded"])
def test_channels_that_are_mixed_stay_and_are_named(function, example):
    model = trained(Between(function))
    if function is assigning and example is None:
        with pytest.raises(ValueError, match="pass one batch as example"):
            methods.EarlyBird(model)
        return
    with pytest.warns(UserWarning, match=r"keeps every channel of first\.0 \(.+\), first\.1 \("):
        methods.EarlyBird(model, example=example).prune()
    assert (model.first[0].out_channels, model.second[0].out_channels, model(X).shape[1]) == (8, 4, 3)


def test_a_head_is_never_pruned_alone_in_silence():
    body = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 6), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    with pytest.warns(UserWarning, match=r"0 \(they pass through GroupNorm\), 2 \(no affine batch norm"):
        methods.EarlyBird(model)


@pytest.mark.parametrize("example", [None, X], ids=["traced", "recorded"])
def test_a_branch_that_runs_only_in_training_is_narrowed_too(example):
    class Auxiliary(Between):
        def forward(self, x):
            x = self.first(x)
            return self.last(self.second(x)), self.function(x) if self.training else None

    model = trained(Auxiliary(nn.Conv2d(8, 3, 1)))
    state = torch.get_rng_state()
    methods.EarlyBird(model, example=example).prune()
    assert torch.get_rng_state().equal(state)
    assert model.function.in_channels == model.first[0].out_channels < 8
    assert model.train()(X)[1].shape[1] == 3


def test_a_model_that_cannot_be_traced_asks_for_an_example():
    model = methods.l0_(hugging_face_resnet(), "output").eval()
    with pytest.warns(UserWarning, match="removes no units.*pass one batch as example"):
        assert_close(methods.export_l0(model)(X).logits, model(X).logits)
    with pytest.raises(ValueError, match="cannot be called on example"):
        methods.EarlyBird(ResNet(), example=torch.zeros(1, 5, 8, 8))


def test_a_bayesian_model_starts_as_the_dense_one_and_learns_under_ucb():
    dense, calls = trained(ResNet()), []
    model = copy.deepcopy(dense)
    model.fc.register_forward_hook(lambda *_: calls.append(1))
    model.stem.requires_grad_(False)
    methods.bayesian_(model, rho_init=-4, filter_fn=lambda layer, name: "downsample" not in name)
    assert_close(model(X), dense(X))
    assert calls == [1]
    assert not any(each.requires_grad for each in model.stem.parameters())
    assert type(model.blocks[1].downsample[0]) is nn.Conv2d
    method, data = methods.UCB(model), [(X, torch.tensor([0, 1, 2, 0]))]
    method.learn(data, epochs=2)
    method.begin_task(data)
    assert len(method.rates()) == 9  # seven convolutions, and the last layer's weight and bias


@pytest.mark.parametrize("convert", [methods.bayesian_, partial(methods.l0_, gates="weight")])
def test_a_converter_names_what_it_leaves(convert):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), sk.nn.SparseLinear(4, 4, density=0.5), nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=r"skipped 0 \(it is no dense.*, 1 \("):
        convert(model)
    with warnings.catch_warnings(), pytest.raises(ValueError, match="must hold a torch"):
        convert(model)


def test_a_rewind_point_takes_a_model_under_torchs_pruning():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    prune.l1_unstructured(model[0], "weight", 0.25)
    prune.l1_unstructured(model[0], "bias", 0.5)
    model(torch.randn(3, 4))
    early, start = (
        (model[0].weight.detach().clone(), model[0].bias.detach().clone()),
        methods.RewindPoint(model),
    )
    for each in model.parameters():
        each.data.mul_(3)
    methods.prune_and_rewind_(model, 0.5, start)
    kept = model[0].pattern.to_mask()
    assert early[0][kept].all()
    assert_close((model[0].weight + 0, model[0].bias), (early[0] * kept, early[1]))
