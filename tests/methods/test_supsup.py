import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.methods import ScoreTrainer, SupSup, TaskStream
from sparsecl_kernels.methods.samples import Samples
from sparsecl_kernels.methods.supermasks import task_inference
from sparsecl_kernels.methods.supermasks.task_inference import MODES, Search
from sparsecl_kernels.nn import SupermaskConv2d, SupermaskLinear

from ..support import assert_rounded, exact
from .toys import CLASSES, RATES, WIDTH, batches, perceptron, sample, trained


def normalised():
    layers = SupermaskLinear(WIDTH, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, SupermaskLinear(48, 20))


def convolutional():
    features = SupermaskConv2d(4, 12, 3, padding=1, density=0.5), nn.BatchNorm2d(12, affine=False), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (4, 4, 4)), *features, nn.Flatten(), SupermaskLinear(192, 20))


class Branching(nn.Module):
    """vmap cannot run this."""

    def forward(self, x):
        return x if x.sum() < 1e9 else -x


@pytest.fixture(scope="module")
def supsup():
    torch.manual_seed(0)
    return trained(perceptron(), 40)


@pytest.mark.parametrize("objective", ["G", "H"])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_finds_the_task(supsup, mode, objective):
    found = [
        supsup.infer_task(sample(task, 8)[0], mode=mode, objective=objective) for task in range(0, 40, 4)
    ]
    assert found == list(range(0, 40, 4))


def test_heats_weigh_the_whole_batch(supsup, monkeypatch):
    monkeypatch.setattr(task_inference, "_PASSES_A_HEAT", 80)
    x = torch.cat([sample(31, 1)[0], sample(17, 30)[0]])
    assert (supsup.infer_task(x[:1]), supsup.infer_task(x)) == (31, 17)


def test_a_mixed_batch_gets_a_task_a_sample(supsup):
    tasks = torch.randint(40, (12,))
    x, labels = map(torch.cat, zip(*(sample(int(task), 1) for task in tasks), strict=True))
    assert torch.equal(supsup.infer_tasks(x), tasks)
    assert torch.equal(supsup(x, tasks).argmax(1), labels)
    alone = [supsup.infer_task(each[None], mode="one-shot") for each in x]
    assert supsup.infer_tasks(x, mode="one-shot").tolist() == alone
    assert supsup.infer_tasks(x[:0]).shape == (0,)


@pytest.mark.parametrize("objective", ["G", "H"])
def test_searches_follow_the_float_formulas(device, objective):
    with device:
        model = nn.Sequential(SupermaskLinear(20, 9), nn.ReLU(), SupermaskLinear(9, 6))
    x = torch.randn(2, 20, device=device)
    supsup, masks = SupSup(model, CLASSES), []
    search = Search(supsup._network, CLASSES, objective)
    for task in range(5):
        supsup.begin_task()
        masks.append([layer.mask.to_bool().cpu() for layer in model[::2]])
        supsup.end_task()
        if task in (1, 4):  # twice, since the sum of the masks is kept between calls
            slopes = search.slopes(supsup._bank, Samples.of([x], {}))

    def outputs(alpha):
        first, last = (
            exact(model[2 * i].weight_orig) * sum(a * m[i] for a, m in zip(alpha, masks, strict=True))
            for i in (0, 1)
        )
        return linear(linear(exact(x), first).relu(), last)

    alpha = torch.full((5,), 0.2, dtype=torch.float64, requires_grad=True)
    mixed, own = outputs(alpha), torch.stack([outputs(row) for row in torch.eye(5)], 1).softmax(-1)
    if objective == "G":
        value = (mixed.softmax(-1).detach() * mixed)[:, CLASSES:].sum(1)
        doubts = (own[..., CLASSES:].sum(-1) / own[..., :CLASSES].sum(-1)).log()
    else:
        value, doubts = (torch.special.entr(each).sum(-1) for each in (mixed.softmax(-1), own))
    assert_rounded(slopes, torch.autograd.grad(value.mean(), alpha)[0], scale=1)
    assert_rounded(search._doubts_at_once(supsup._bank, Samples.of([x], {})), doubts)


@pytest.mark.parametrize(
    "build", [perceptron, normalised, convolutional, lambda: perceptron().append(Branching())]
)
def test_earlier_tasks_never_change_and_are_found(build):
    supsup, tests, before = SupSup(build(), CLASSES), [sample(task) for task in range(3)], []
    for task, (x, _) in enumerate(tests):
        supsup.train().begin_task()
        ScoreTrainer(supsup).fit(batches(task, 60), RATES)
        before.append(supsup.eval()(x))
        supsup.end_task()
    supsup.train()
    for task, (x, labels) in enumerate(tests):
        supsup(x + 5, task)
        assert torch.equal(supsup(x, task), before[task])
        assert torch.equal(supsup(x).argmax(1), labels)
        with torch.inference_mode():
            assert supsup.infer_task(x[:1].clone()) == supsup.infer_task(x.clone(), mode="binary") == task
    supsup(x.requires_grad_(), 0).sum().backward()  # nothing kept was made in inference mode
    assert all(module.training for module in supsup.modules())


def test_a_parameter_that_thaws_later_spares_the_earlier_tasks():
    model = perceptron().append(nn.Linear(20, 20).requires_grad_(False))
    supsup, x = trained(model, 1), sample(0)[0]
    before = supsup(x, 0)
    model.requires_grad_(True)
    supsup.begin_task()
    ScoreTrainer(supsup).fit(batches(1, 5), RATES)
    supsup.end_task()
    assert torch.equal(supsup(x, 0), before)


@pytest.mark.parametrize("rule", [{}, {"density": 0.5}])
def test_transfer_starts_from_the_majority_of_earlier_masks(rule):
    layer = SupermaskLinear(20, 10, **rule)
    supsup, votes = SupSup(layer, 3), 0
    for _ in range(3):
        supsup.begin_task()
        votes += layer.mask.to_bool().int()
        supsup.end_task()
    supsup.begin_task(transfer=True)
    kept = layer.mask.to_bool()
    assert votes[kept].min() >= votes[~kept].max()
    assert 0.3 < kept.float().mean() < 0.7


def test_state_moves_into_a_wrapper_with_any_number_of_tasks(tmp_path):
    source, x = trained(normalised(), 2), sample(1)[0]
    sk.save(source, tmp_path / "tasks")
    targets = [SupSup(normalised(), CLASSES), trained(normalised(), 3)]
    for target in targets:
        target.load_state_dict(source.state_dict())
    with torch.device("meta"):
        hollow = SupSup(normalised(), CLASSES)
    targets += [
        sk.load(hollow, tmp_path / "tasks"),
        copy.deepcopy(source),
        pickle.loads(pickle.dumps(source)),
    ]
    for target in targets:
        assert target.num_tasks == 2
        assert torch.equal(target(x), source(x, 1))
        assert target.add_task(source.task_state(0)) == 2
        assert torch.equal(target(x, 2), source(x, 0))
    assert_rounded(source(x, 1), copy.deepcopy(source).double()(x.double()))
    compiled = torch.compile(source.eval(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, 1), source(x, 1))


def test_a_stream_gets_a_mask_for_each_new_task_and_none_for_an_old_one():
    supsup = SupSup(perceptron(), CLASSES)
    stream = TaskStream(supsup, RATES)
    stream.feed(
        batch
        for task, steps in [(0, 75), (1, 45), (0, 9), (2, 60), (1, 3), (3, 50)]
        for batch in batches(task, steps)
    )
    stream.close()
    assert supsup.num_tasks == 4
    for task in range(4):
        x, labels = sample(task)
        assert torch.equal(supsup(x, task).argmax(1), labels)


def test_a_module_that_is_used_twice_keeps_its_own_parameters():
    norm = nn.LayerNorm(8)
    supsup, weight = SupSup(nn.Sequential(norm, SupermaskLinear(8, 8), norm), 3), norm.weight
    supsup.begin_task()
    supsup(torch.randn(2, 8), supsup.end_task())
    assert norm.weight is weight


class Reader(nn.Module):
    """Takes named inputs, puts the samples second on the way, and returns more than a tensor."""

    def __init__(self):
        super().__init__()
        self.query, self.embedding = nn.Parameter(torch.randn(5, 8)), nn.Embedding(20, 8)
        self.project, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 6)

    def forward(self, tokens, weights=None, *, scale=1.0, careful=False):
        states = self.project(self.embedding(tokens).transpose(0, 1)) + self.project(self.query)[:, None]
        if careful and not states.isfinite().all():  # vmap cannot run this
            raise ValueError
        states = states if weights is None else states * weights.T[..., None]
        pooled = self.norm(states.sum(0))
        return {"logits": self.head(pooled) * scale, "more": (pooled, None)}


def with_random_tasks(model, head, count=3, **inputs):
    """A Piggyback model, and each of its tasks as a plain model that was built by hand."""
    backbone, plain = copy.deepcopy(model), []
    supsup = SupSup(sk.methods.piggyback_(model, filter_fn=lambda _, name: name != head), 2)
    for _ in range(count):
        supsup.train().begin_task()
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            nn.init.normal_(parameter, 0.3, 0.5)
        supsup(**inputs)["logits"].sum().backward()
        state = model.state_dict()
        for name, layer in model.named_modules():
            if isinstance(layer, SupermaskLinear):
                state[f"{name}.weight"] = layer.weight_orig * (layer.scores >= 0)
        plain.append(copy.deepcopy(backbone).eval())
        plain[-1].load_state_dict({name: state[name] for name in backbone.state_dict()})
        supsup.end_task()
    return supsup, plain


@pytest.mark.filterwarnings("ignore:piggyback_ left")
@pytest.mark.parametrize("careful", [False, True])
def test_named_inputs_reach_the_model_and_its_own_output_comes_back(careful):
    inputs = {
        "tokens": torch.randint(20, (5, 5)),
        "weights": torch.rand(5, 5),
        "scale": 2.0,
        "careful": careful,
    }
    supsup, plain = with_random_tasks(Reader(), "head", **inputs)
    tasks, calls = torch.tensor([2, 0, 1, 0, 2]), []
    inputs["weights"].requires_grad_()
    wanted = [model(**inputs) for model in plain]
    for task, want in enumerate(wanted):
        assert_close(supsup(**inputs, task=task), want)
        assert_close(supsup.export(task)(**inputs), want)

    supsup.model.register_forward_hook(lambda *_: calls.append(1))
    mixed, logits = supsup(**inputs, task=tasks), torch.stack([each["logits"] for each in wanted])
    assert len(calls) == (3 if careful else 1)
    assert mixed["more"][1] is None
    got, want = mixed["logits"], logits[tasks, torch.arange(5)]
    assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert_close(
        *(torch.autograd.grad(each.sum(), inputs["weights"]) for each in (got, want)), atol=1e-4, rtol=1e-4
    )

    doubts = logits[..., 2:].logsumexp(-1) - logits[..., :2].logsumexp(-1)
    assert supsup.infer_tasks(**inputs).equal(doubts.argmin(0))
    assert_close(supsup(**inputs), wanted[doubts.sum(1).argmin()])
    assert supsup.infer_task(**inputs, mode="one-shot") in range(3)
    with pytest.raises(TypeError, match="could be task or weights"):
        supsup(inputs["tokens"], 1)
    with pytest.raises(ValueError, match="each input must have the samples first"):
        supsup(inputs["tokens"], torch.rand(4, 5), task=tasks)


def test_a_hugging_face_classifier_serves_a_batch_of_several_tasks():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, **sizes))
    inputs = {"input_ids": torch.randint(30, (4, 6)), "attention_mask": torch.ones(4, 6).long().tril(2)}
    (supsup, plain), tasks = with_random_tasks(model, "classifier", **inputs), torch.tensor([1, 2, 0, 1])
    out = supsup(**inputs, task=tasks)
    assert type(out) is type(plain[0](**inputs))
    assert_close(out.logits, torch.stack([each(**inputs).logits for each in plain])[tasks, torch.arange(4)])
    assert supsup(**inputs, labels=tasks % 2, task=0).loss > 0
    with pytest.raises(ValueError, match="no loss"):
        supsup(**inputs, labels=tasks % 2, task=tasks)
    exported = supsup.export(1)
    assert [type(each) for each in exported.modules()] == [type(each) for each in plain[1].modules()]
    assert_close(exported.state_dict(), plain[1].state_dict())


def test_an_export_is_the_tasks_own_and_shares_nothing():
    supsup, x = trained(convolutional().append(nn.Linear(20, 20)), 2), sample(0)[0]
    want, exported = supsup(x, 0), supsup.export(0)
    assert_close(exported(x), want)
    assert (type(exported[1]), exported.training, supsup.model.training) == (nn.Conv2d, False, True)
    assert all(type(each) is nn.Parameter for each in exported.parameters())
    for tensor in exported.state_dict().values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.zero_()
    assert supsup(x, 0).equal(want)


def test_between_tasks_only_bits_are_held_and_the_last_mask_stays():
    model, x = sk.methods.piggyback_(nn.Sequential(nn.Linear(256, 256, bias=False))), torch.randn(2, 256)
    supsup, scores = SupSup(model, 2), model[0].scores
    for _ in range(2):
        supsup.begin_task()
        assert (model[0].scores is scores, scores.shape) == (True, (256, 256))
        nn.init.normal_(scores)
        (learned := supsup(x)).sum().backward()
        supsup.end_task()
        assert (scores.untyped_storage().nbytes(), scores.grad) == (0, None)
        assert_close(model(x), learned)
    assert sum(each.nbytes for each in supsup.state_dict().values()) < 256 * 256 * (4 + 3 / 8) + 1000
    served = SupSup(sk.methods.piggyback_(nn.Sequential(nn.Linear(256, 256, bias=False))), 2)
    served.add_task(supsup.task_state(0))
    assert not served.model[0].scores.numel()

    supsup.begin_task()  # a checkpoint from within a task, into a wrapper that is between tasks
    served.load_state_dict(supsup.state_dict())
    assert served.model[0].scores.equal(scores)
    mixed = served(x, torch.tensor([2, 1]))
    assert_close(mixed, torch.stack([supsup(x)[0], learned[1]]))


@pytest.mark.parametrize("form", ["sparse", "masked"])
def test_each_task_keeps_the_pattern_of_its_head(form):
    def build():
        return SupSup(sk.sparsify_(nn.Sequential(SupermaskLinear(16, 16), nn.Linear(16, 8)), 0.5, to=form), 4)

    supsup, x, learned = build(), torch.randn(3, 16), []
    head = supsup.model[1]
    for _ in range(2):
        supsup.begin_task()
        if form == "sparse":
            sk.methods.SET(head, 100, every=1).step()
        else:
            head.set_mask(torch.rand(8, 16) < 0.5)
        learned.append(supsup(x))
        supsup.end_task()
    supsup.begin_task()
    (loaded := build()).load_state_dict(supsup.state_dict())
    for task, want in enumerate(learned):
        assert_close([supsup(x, task), loaded(x, task), supsup.export(task)(x)], [want] * 3)


def test_misuse_is_named(supsup):
    fresh, x = SupSup(perceptron(outputs=CLASSES), CLASSES), sample(0)[0]
    damaged = supsup.state_dict() | {"tasks.0.mask_words": supsup.state_dict()["tasks.0.mask_words"][:3]}
    for call, error, message in [
        (lambda: SupSup(nn.Linear(2, 2), 2), ValueError, "model must have a SupermaskLinear"),
        (fresh.end_task, ValueError, "no task is open"),
        (lambda: fresh(x), ValueError, "no finished task"),
        (lambda: supsup(x, 40), IndexError, "below 40"),
        (lambda: supsup(x, -1), IndexError, "at least 0"),
        (lambda: supsup.infer_task(x, mode="best"), ValueError, "mode must be one of"),
        (lambda: supsup.infer_task(x[0]), ValueError, "x must be a batch"),
        (lambda: supsup.infer_task(x[:0]), ValueError, "at least one sample"),
        (lambda: supsup.infer_task(x * math.nan), ValueError, "not finite"),
        (lambda: supsup.add_task({}), ValueError, "a task must hold"),
        (lambda: supsup.load_state_dict(damaged), ValueError, "one number of tasks"),
        (lambda: trained(fresh.model, 2).infer_task(x, objective="G"), ValueError, "more outputs than"),
        (lambda: [fresh.begin_task() for _ in range(2)], ValueError, "still open"),
        (lambda: fresh.model[0].freeze() and fresh.infer_task(x), ValueError, "was frozen after"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert supsup.num_tasks == 40
