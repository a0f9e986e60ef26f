"""Calls from several Python threads at once, and from forked DataLoader workers."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sparsecl_kernels as sk

from ..integration.layers import learn_two_tasks, supsup
from .workloads import WORKLOADS, step, workload

THREADS, ROUNDS, SECONDS = 4, 5, 60


@pytest.fixture(autouse=True)
def _kernels_share_their_work_and_threads_switch_often():
    threads, interval = torch.get_num_threads(), sys.getswitchinterval()
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    yield
    torch.set_num_threads(threads)
    sys.setswitchinterval(interval)


def assert_alike_together_and_alone(run, model):
    """`run(model, thread)`. The first calls start together, so they also race to build the plans."""
    alone, start = copy.deepcopy(model), Barrier(THREADS, timeout=SECONDS)

    def repeat(thread):
        start.wait()
        return [run(model, thread) for _ in range(ROUNDS)]

    with ThreadPoolExecutor(THREADS) as pool:
        for thread, results in enumerate(list(pool.map(repeat, range(THREADS), timeout=SECONDS))):
            assert_close(results, [run(alone, thread)] * ROUNDS)


@pytest.mark.parametrize("name", WORKLOADS)
def test_threads_share_a_model(name):
    model, x = workload(name)
    inputs = [torch.randn_like(x, requires_grad=True) for _ in range(THREADS)]
    assert_alike_together_and_alone(lambda model, thread: step(model, inputs[thread]), model.eval())


def test_threads_ask_supsup_for_different_tasks():
    model, x = learn_two_tasks(supsup()), torch.randn(3, 24)
    model.begin_task()
    assert_alike_together_and_alone(lambda model, thread: model(x, thread % 3), model)


def test_threads_ask_dendrites_for_different_tasks():
    layers = (sk.nn.DendriticLinear(8, 8, segments=2, context_features=8) for _ in range(2))
    model, x = sk.methods.Dendrites(nn.Sequential(*layers)), torch.randn(3, 8)
    for _ in range(2):
        model.begin_task(TensorDataset(torch.randn(4, 8), torch.zeros(4)))
        model.end_task()
    assert_alike_together_and_alone(lambda model, thread: model(x, thread % 2), model)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_forked_after_the_parent_used_threads():
    jobs = [(model.eval(), x) for model, x in map(workload, WORKLOADS)]

    def run(job):
        # After a backward pass, a build of torch for a GPU refuses one in any forked process.
        return job[0](job[1]).to_dense().detach() if torch.accelerator.current_accelerator() else step(*job)

    want = list(map(run, jobs))
    loader = DataLoader(
        jobs, None, num_workers=2, collate_fn=run, timeout=SECONDS, multiprocessing_context="fork"
    )
    assert_close(list(loader), want, rtol=1e-4, atol=1e-4)
