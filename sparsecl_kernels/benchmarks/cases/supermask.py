"""Supermasks and SupSup against float masks."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...baselines import supermask as plain
from ...baselines import supsup as plain_supsup
from ...baselines.models import PackedLinear
from ...formats.mask_stack import MaskStack
from ...methods import ScoreTrainer, SupSup, piggyback_, warm_then_fall
from ...nn.supermask import SupermaskLinear
from ...ops.dense.libraries import has_onednn
from ...ops.supermask import superpose
from ...profiling.profile import held_bytes
from ...runtime.bits import word_count
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches

_WIDTHS, _CLASSES = (784, 300, 100, 500), 10
_STEPS = 50


def random_masks(tasks: int, shape: tuple[int, ...], device: torch.device) -> tuple[MaskStack, Tensor]:
    """Packed, and as one float matrix."""
    count = math.prod(shape)
    words = torch.randint(-(2**31), 2**31, (tasks, word_count(count)), dtype=torch.int32, device=device)
    masks = MaskStack(words, shape).to_bool()
    return MaskStack.from_bool(masks), masks.flatten(1).float()


def superposition_race(tasks: int, shape: tuple[int, ...], device: torch.device) -> Race:
    stack, floats = random_masks(tasks, shape, device)
    weight, grad = torch.randn(2, *shape, device=device)
    alpha = torch.rand(tasks, device=device, requires_grad=True)

    def step(mix: Callable[..., Tensor], masks: object) -> object:
        out = mix(weight, masks, alpha)
        return out, torch.autograd.grad(out, alpha, grad)

    baselines = {"float matrix": partial(step, plain.superpose, floats)}
    nbytes = {"ours": stack.nbytes, "float matrix": floats.nbytes}
    return Race(partial(step, superpose, stack), baselines, nbytes=nbytes)


def _network(device: torch.device) -> tuple[nn.Sequential, list[SupermaskLinear]]:
    layers = [SupermaskLinear(*sizes, device=device) for sizes in pairwise(_WIDTHS)]
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]), layers


def _digits(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Like normalised MNIST in what matters to speed: 81% of the pixels are one value."""
    labels, ink = torch.randint(_CLASSES, (count,)), torch.rand(count, _WIDTHS[0])
    strokes = torch.rand(_CLASSES, _WIDTHS[0], generator=torch.Generator().manual_seed(0))[labels] * 0.38
    return ((ink * (torch.rand_like(ink) < strokes) - 0.1307) / 0.3081).to(device), labels.to(device)


def _training(device: torch.device) -> Race:
    model, layers = _network(device)
    ours = ScoreTrainer(model)
    theirs = plain_supsup.Trainer(
        [each.weight_orig for each in layers], [each.scores.detach().clone() for each in layers]
    )
    batches, rates = [_digits(128, device) for _ in range(_STEPS)], warm_then_fall()[-_STEPS:]

    def check() -> None:
        # One step only: rounding flips the few scores that land on the threshold, and the runs then part.
        assert_matches(ours.fit(batches, rates[:1]), theirs.fit(batches, rates[:1]))
        for layer, scores in zip(layers, theirs.scores, strict=True):
            if ((layer.scores - scores).abs() < rates[0] / 10).float().mean() < 0.999:
                raise AssertionError("the scores differ from the baseline's after one step")

    race = Race(partial(ours.fit, batches, rates), {"eager": partial(theirs.fit, batches, rates)}, check)
    return race.with_onednn("eager", device)


def _inference(tasks: int, mode: str, device: torch.device) -> Race:
    model, layers = _network(device)
    supsup, weights = SupSup(model, _CLASSES, mode=mode), [layer.weight_orig for layer in layers]
    stacks, floats = zip(*(random_masks(tasks, layer.weight_shape, device) for layer in layers), strict=True)
    for masks in zip(*stacks, strict=True):
        supsup.add_task({f"{2 * depth}.mask_words": mask.words for depth, mask in enumerate(masks)})
    x = _digits(1, device)[0]
    one_shot = partial(plain_supsup.one_shot, x, weights, floats, _CLASSES)

    def doubt(task: int) -> float:
        masked = [weight * each[task].view_as(weight) for weight, each in zip(weights, floats, strict=True)]
        outputs = plain_supsup.perceptron(x, masked)[0]
        return float(outputs[_CLASSES:].logsumexp(0) - outputs[:_CLASSES].logsumexp(0))

    def check() -> None:
        found, right = (
            supsup.infer_task(x),
            one_shot() if mode == "one-shot" else min(range(tasks), key=doubt),
        )
        if found != right:
            raise AssertionError(f"task {found} where float masks give {right}")

    baselines = {"float matrix": one_shot, "broadcast": partial(one_shot, plain.superpose_by_broadcast)}
    nbytes = {"ours": sum(each.nbytes for each in stacks)} | dict.fromkeys(
        baselines, sum(each.nbytes for each in floats)
    )
    return Race(partial(supsup.infer_task, x), baselines, check, nbytes)


def frozen_race(inputs: int, outputs: int, batch: int, device: torch.device) -> Race:
    layer, x = SupermaskLinear(inputs, outputs, device=device), torch.randn(batch, inputs, device=device)
    dense = layer.weight_orig * (layer.scores >= 0)
    nbytes = {"ours": held_bytes(layer.freeze()), "dense": dense.nbytes}
    baselines: dict[str, Contender] = {"dense": partial(linear, x, dense)}
    if PackedLinear.suits(x):
        baselines["oneDNN"] = partial(PackedLinear(layer.to_dense(), batch), x)
    return Race(partial(layer, x), baselines, nbytes=nbytes)


def _layer(inputs: int, outputs: int, density: float | None, device: torch.device) -> Race:
    ours = SupermaskLinear(inputs, outputs, density=density, device=device)
    theirs = plain.SupermaskLinear(ours.weight_orig, density=density)
    theirs.scores = ours.scores
    x, grad = torch.randn(128, inputs, device=device), torch.randn(128, outputs, device=device)

    def step(layer: nn.Module) -> object:
        out = layer(x)
        return out, torch.autograd.grad(out, ours.scores, grad)

    return Race(partial(step, ours), {"eager": partial(step, theirs)}).with_onednn("eager", device)


def _serving(width: int, samples: int, tasks: int, tokens: int, device: torch.device) -> Race:
    """Stored Piggyback tasks over a transformer's feed-forward block."""
    block = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    supsup = SupSup(piggyback_(block.to(device)), 1).eval()
    for _ in range(tasks):
        words = torch.randint(-(2**31), 2**31, (2, width * width // 8), dtype=torch.int32, device=device)
        supsup.add_task({"0.mask_words": words[0], "2.mask_words": words[1]})
    x = torch.randn(samples, *[tokens] * (tokens > 1), width, device=device)
    numbers, dense = torch.arange(samples, device=device) % tasks, supsup.export(0).requires_grad_(False)
    baselines = {"dense": partial(dense, x)}
    if device.type == "cpu" and has_onednn():
        first, last = (PackedLinear(layer, samples * tokens) for layer in (dense[0], dense[2]))  # type: ignore[index]
        baselines["oneDNN"] = partial(nn.Sequential(first, nn.GELU(), last), x)
    ours = partial(supsup, x, task=numbers if tasks > 1 else 0)

    def check() -> None:
        assert_matches(
            ours(),
            torch.stack([supsup.export(task)(x[sample]) for sample, task in enumerate(numbers.tolist())]),
        )

    return Race(ours, baselines | ({"one task": partial(supsup, x, task=0)} if tasks > 1 else {}), check)


def _in_a_row(calls: int, build: Callable[[torch.device], Race], device: torch.device) -> Race:
    """As a server makes them. A lone call finds the caches filled by the contender before it."""

    def repeated(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: [call() for _ in range(calls)]

    race = build(device)
    return Race(
        repeated(race.ours), {name: repeated(each) for name, each in race.baselines.items()}, race.check
    )


_case = partial(Case, "supermask")
CASES = [
    _case("superpose 250 x 300x784, with backward", partial(superposition_race, 250, (300, 784))),
    _case(
        "superpose 2,500 x 300x784, with backward",
        partial(superposition_race, 2500, (300, 784)),
        quick=False,
    ),
    _case("infer_task, 2,500 tasks", partial(_inference, 2500, "auto"), quick=False),
    _case(
        "infer_task, 2,500 tasks, one-shot",
        partial(_inference, 2500, "one-shot"),
        quick=False,
    ),
    _case(f"{_STEPS} SupSup training steps, batch 128", _training),
    _case("stored task, 768->3072->768, 1 sample", partial(_serving, 768, 1, 1, 1)),
    _case(
        "stored task, 768->3072->768, 1 sample, 30 calls in a row",
        partial(_in_a_row, 30, partial(_serving, 768, 1, 1, 1)),
        quick=False,
    ),
    _case("stored task, 768->3072->768, 32 samples", partial(_serving, 768, 32, 1, 1), quick=False),
    _case(
        "stored tasks, 768->3072->768, 32 samples of 32 tasks",
        partial(_serving, 768, 32, 32, 1),
        quick=False,
    ),
    _case(
        "stored tasks, 384->1536->384, 8 x 24 tokens of 8 tasks",
        partial(_serving, 384, 8, 8, 24),
        quick=False,
    ),
    _case("edge-popup 784->300, batch 128, training", partial(_layer, 784, 300, 0.5)),
    _case("frozen 4096->4096, batch 1", partial(frozen_race, 4096, 4096, 1)),
    _case("frozen 4096->4096, batch 16", partial(frozen_race, 4096, 4096, 16)),
    _case("frozen 4096->4096, batch 256", partial(frozen_race, 4096, 4096, 256), quick=False),
]
