"""Every layer under DDP and FSDP2, on two processes with gloo, against one process with the whole batch."""

import copy
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparsecl_kernels as sk

from ..methods import test_sparse_training as sparse_training
from .layers import LAYERS, train_step

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")


def seeded_model(entry, seed):
    torch.manual_seed(seed)
    return entry.used()


def batch_and_share(entry):
    x = torch.randn(entry.shape, generator=torch.Generator().manual_seed(5))
    return x, x.chunk(2)[dist.get_rank()]


def gradients_in_one_process(entry, model, x):
    """BatchTopK selects within each rank's batch, as batch normalisation takes its statistics there."""
    if entry is not LAYERS["BatchTopKLinear"]:
        return train_step(model, x)[1]
    first, second = (train_step(copy.deepcopy(model), half)[1] for half in x.chunk(2))
    return {name: (grad + second[name]) / 2 for name, grad in first.items()}


def assert_ranks_agree(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert_close(*values)


def check_ddp(entry):
    """The ranks start with different weights, patterns and seeds, and must all take those of the first."""
    x, share = batch_and_share(entry)
    model = seeded_model(entry, dist.get_rank())
    model.eval()(x)  # builds plans for a structure that is about to be replaced
    wrapped = DistributedDataParallel(model.train())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_close(
        train_step(model, share, wrapped)[1], gradients_in_one_process(entry, seeded_model(entry, 0), x)
    )
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast:
        for _ in range(2):
            optimizer.step()
            grads = train_step(model, share, wrapped)[1]
    assert_ranks_agree(grads)
    resent = [tensor for call in broadcast.call_args_list for tensor in call.args[1]]
    assert not [tuple(each.shape) for each in resent if each.numel() > 1 and not each.is_floating_point()]
    (wrapped(share).sum() + wrapped(share).sum()).backward()


def sharded(model):
    shard_whole(model.layer)
    return shard_whole(model)


def check_fsdp2(entry):
    x, share = batch_and_share(entry)
    model, whole = sharded(seeded_model(entry, 0)), seeded_model(entry, 0)
    model.load_state_dict(model.state_dict())
    grads = {key: grad.full_tensor() for key, grad in train_step(model, share)[1].items()}
    assert_close(grads, gradients_in_one_process(entry, whole, x))
    for each in model, whole:
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    if (
        entry.is_product and entry is not LAYERS["BatchTopKLinear"]
    ):  # the others keep statistics of their own rank's rows
        assert_close(model.eval()(x), whole.eval()(x))


def check_seeds(entry):
    """Under FSDP2, ranks that drew different patterns, masks and seeds must compute the same function."""
    model = sharded(seeded_model(entry, dist.get_rank()))
    assert_ranks_agree(model.eval()(batch_and_share(entry)[0]).detach())


def check_seeds_drawn_after_sharding(entry):
    torch.manual_seed(dist.get_rank())
    model = sharded(entry.fresh("meta")).to_empty(device="cpu")
    for module in model, model.layer:
        module.reset_parameters()
    assert_ranks_agree(model.eval()(batch_and_share(entry)[0]).detach())


def check_patterns_that_drift(wrap):
    """Every rank raises, so that none is left waiting."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(sk.nn.MaskedLinear(8, 8))
    wrapped, x = wrap(model), torch.ones(2, 8)
    model[0].set_mask(torch.rand(8, 8) < 0.5)
    wrapped(x).sum().backward()
    model[0].set_mask(torch.arange(64).view(8, 8) > dist.get_rank())
    with pytest.raises(RuntimeError, match="on every rank"):
        wrapped(x)


def check_a_task_begun_after_wrapping():
    torch.manual_seed(dist.get_rank())
    DistributedDataParallel(model := sk.methods.SupSup(sk.nn.SupermaskLinear(8, 8), 4))
    model.begin_task()
    assert_ranks_agree(model.task_state())


def shard_whole(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


DRAWN = ["SparseLinear", "SparseConv2d", "MaskedLinear", "SupermaskLinear", "SupermaskConv2d"]
CHECKS = {
    f"{title}-{name}": partial(check, LAYERS[name])
    for title, check, names in (
        ("DDP", check_ddp, LAYERS),
        ("FSDP2", check_fsdp2, LAYERS),
        ("seeds", check_seeds, [*DRAWN, "SupermaskLinear-given", "WideLinear-trainable", "SupSup"]),
        ("meta", check_seeds_drawn_after_sharding, DRAWN),
    )
    for name in names
} | {
    "drift-DDP": partial(check_patterns_that_drift, DistributedDataParallel),
    "drift-FSDP2": partial(check_patterns_that_drift, shard_whole),
    "begin_task": check_a_task_begun_after_wrapping,
}
CHECKS |= {
    f"RigL-{name}": partial(sparse_training.check_ranks_rewire_as_one_process, name)
    for name in sparse_training.LAYERS
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    faults = {}
    for name, check in CHECKS.items():
        try:
            check()
            faults[name] = None
        except Exception:
            faults[name] = traceback.format_exc()
    torch.save(faults, folder / f"rank {rank}")
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down


@pytest.fixture(scope="module")
def faults_by_rank(tmp_path_factory):
    """One pair of processes serves every test, since starting them takes longer than all the checks."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"rank {rank}") for rank in range(2)]


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks_train_as_one_process(name, faults_by_rank):
    for faults in faults_by_rank:
        if faults[name] is not None:
            pytest.fail(faults[name], pytrace=False)
