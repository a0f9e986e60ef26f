import copy

import pytest
import torch
from torch import nn

from sparsecl_kernels.methods import MAS, UCB, Continual, Selfless, TaskFree
from sparsecl_kernels.nn import BayesianLinear

from .test_continual import assert_same
from .toys import CLASSES, WIDTH, batches, sample


def built(kind, **options):
    torch.manual_seed(0)
    layer = BayesianLinear if kind is UCB else nn.Linear
    method = kind(nn.Sequential(layer(WIDTH, 16), nn.ReLU(), layer(16, CLASSES)), **options)
    return TaskFree(method, lr=0.02, window=15)


def stream_of(*lengths):
    torch.manual_seed(1)
    return [batch for task, steps in enumerate(lengths) for batch in batches(task, steps)]


def test_a_stream_is_learned_as_if_its_boundaries_were_given():
    found, given, data = built(MAS), built(MAS).method, stream_of(40, 55, 35)
    found.feed(data)
    found.close()
    for part in data[:40], data[40:95], data[95:]:
        given.begin_task()
        given.fit(given.batches(part), given.optimizer(0.02), len(part), anneal=False)
        given.end_task(part[-15:])
    assert_same(found.method, given)


def test_outliers_end_no_task_and_are_still_learned():
    stream, data = built(Continual), stream_of(60)
    stream.feed([*data[:40], sample(7), sample(8), *data[40:44]])
    assert stream.method.num_tasks == 0
    assert stream.state_dict()["optimizer.0.step"] == 46


def test_a_task_also_ends_after_so_many_steps():
    stream = TaskFree(built(MAS).method, every=10)
    stream.feed(stream_of(35))
    assert stream.method.num_tasks == 3


@pytest.mark.parametrize(("kind", "options"), [(Selfless, {"strength": 0.1}), (UCB, {"examples": 2000})])
def test_it_forgets_less_than_finetuning(kind, options):
    scores = []
    for stream in built(Continual), built(kind, **options):
        stream.feed(stream_of(*[30] * 12))
        scores.append(stream.method.accuracy([sample(task, 50) for task in range(12)]))
    assert scores[1] > scores[0] + 0.05


@pytest.mark.parametrize("stop", [0, 20, 42, 50])
def test_it_goes_on_from_a_state_dict(stop):
    whole, first, second = built(MAS), built(MAS), built(MAS)
    data = [{"input": x, "labels": y} for x, y in stream_of(40, 30)]
    whole.feed(data)
    first.feed(data[:stop])
    second.method.load_state_dict(copy.deepcopy(first.method.state_dict()))
    second.load_state_dict(first.state_dict())
    second.feed(data[stop:])
    assert_same(second.method, whole.method)


def test_a_method_that_must_be_told_the_task_is_refused():
    with pytest.raises(ValueError, match="one head for all tasks"):
        TaskFree(MAS(nn.Linear(2, 2), nn.Linear(2, 2)))
