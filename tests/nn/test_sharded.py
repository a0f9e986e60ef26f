"""Two processes with gloo, started by torchrun, against one process with the whole layer."""

import copy
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.nn import ShardedWideLinear, WideLinear

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")


def stack(kind, fan_out, k, **options):
    return nn.Sequential(
        kind(50, 301, fan_out=fan_out, k=k, seed=1, **options),
        kind(301, 77, fan_out=fan_out, seed=2, **options),
    )


def check_outputs_and_gradients(fan_out=9, k=20, ties=False, **options):
    sharded, whole = (stack(kind, fan_out, k, **options) for kind in (ShardedWideLinear, WideLinear))
    for part, layer in zip(sharded, whole, strict=True):
        mask = torch.rand(layer.mask.shape) < 0.9
        part.set_mask(mask)
        layer.set_mask(sk.BitMask.from_bool(mask))
    values = (torch.ones if ties else torch.randn)(2, 3, 8, requires_grad=True)
    winners = sk.Winners(values, torch.randint(50, values.shape), 50)
    hidden = [model[0](winners) for model in (sharded, whole)]
    assert_close(*((each.values, each.indices, each.width) for each in hidden), rtol=0, atol=0)

    results = []
    for model in copy.deepcopy(sharded), whole:
        out, inputs = model(winners), [values, *model.parameters()]
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), inputs)
        results.append((out, [[each.to_dense() for each in grads] for grads in (first, second)]))
    for grads in results[1][1]:
        grads[1:] = [grad[:, sharded[0].stripes] for grad in grads[1:]]
    assert_close(*results, rtol=1e-4, atol=1e-4)


def check_each_rank_holds_half():
    torch.manual_seed(dist.get_rank())
    layer = ShardedWideLinear(1000, 5000, fan_out=64, trainable=True)
    torch.manual_seed(0)
    whole = WideLinear(1000, 5000, fan_out=64, trainable=True)
    assert layer.values.equal(whole.values[:, layer.stripes])
    assert 2 * layer.values.nbytes == whole.values.nbytes
    assert 2 * layer.mask.nbytes == whole.mask.nbytes


def check_a_state_dict_belongs_to_its_rank():
    layer, states = ShardedWideLinear(10, 40, fan_out=4, trainable=True), [None, None]
    dist.all_gather_object(states, layer.state_dict())
    fresh = ShardedWideLinear(10, 40, fan_out=4, trainable=True)
    fresh.load_state_dict(states[dist.get_rank()])
    assert_close(fresh.state_dict(), layer.state_dict())
    with pytest.raises(ValueError, match="first_stripe"):
        fresh.load_state_dict(states[1 - dist.get_rank()])


def check_mistakes():
    with pytest.raises(ValueError, match="at least the number of ranks, 2"):
        ShardedWideLinear(10, 40, fan_out=1)
    with pytest.raises(ValueError, match="all ranks must give the same"):
        ShardedWideLinear(10, 40 + dist.get_rank(), fan_out=4)
    with pytest.raises(ValueError, match="different shards"):
        nn.parallel.DistributedDataParallel(ShardedWideLinear(10, 40, fan_out=4, trainable=True))


CHECKS = {
    "frozen": check_outputs_and_gradients,
    "ties": partial(check_outputs_and_gradients, ties=True),
    "trainable": partial(check_outputs_and_gradients, fan_out=40, trainable=True),
    "sparse gradients": partial(check_outputs_and_gradients, trainable=True, sparse_grad=True),
    "more winners than a rank has units": partial(
        check_outputs_and_gradients, fan_out=3, k=150, trainable=True
    ),
    "half of the state": check_each_rank_holds_half,
    "state dict": check_a_state_dict_belongs_to_its_rank,
    "mistakes": check_mistakes,
}


def run_rank(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    faults = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check()
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
    torch.save(faults, folder / f"rank {dist.get_rank()}")
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down


@pytest.fixture(scope="module")
def faults_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*torchrun, *rendezvous, __file__, folder], check=True, timeout=300, env=os.environ | loopback
    )
    return [torch.load(folder / f"rank {rank}") for rank in range(2)]


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks_are_one_layer(name, faults_by_rank):
    for faults in faults_by_rank:
        if faults[name] is not None:
            pytest.fail(faults[name], pytrace=False)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedWideLinear(10, 40, fan_out=4)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
