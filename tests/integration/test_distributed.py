"""Every layer under DDP and FSDP2, on two processes with gloo, against one process with the whole batch."""

import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from .layers import LAYERS, train_step

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")


def seeded_model(entry, seed):
    torch.manual_seed(seed)
    return entry.used()


def batch_and_share(entry):
    x = torch.randn(entry.shape, generator=torch.Generator().manual_seed(5))
    return x, x.chunk(2)[dist.get_rank()]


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
    assert_close(train_step(model, share, wrapped)[1], train_step(seeded_model(entry, 0), x)[1])
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast:
        for _ in range(2):
            optimizer.step()
            grads = train_step(model, share, wrapped)[1]
    assert_ranks_agree(grads)
    resent = [tensor for call in broadcast.call_args_list for tensor in call.args[1]]
    assert not [tuple(each.shape) for each in resent if each.numel() > 1 and not each.is_floating_point()]
    (wrapped(share).sum() + wrapped(share).sum()).backward()


def check_fsdp2(entry):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    x, share = batch_and_share(entry)
    model, whole = seeded_model(entry, 0), seeded_model(entry, 0)
    mesh = init_device_mesh("cpu", (2,))
    for module in model.layer, model:
        fully_shard(module, mesh=mesh)
    model.load_state_dict(model.state_dict())
    grads = {key: grad.full_tensor() for key, grad in train_step(model, share)[1].items()}
    assert_close(grads, train_step(whole, x)[1])
    for each in model, whole:
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    if entry.is_product:  # the others keep statistics of their own rank's rows
        assert_close(model.eval()(x), whole.eval()(x))


CHECKS = {"DDP": check_ddp, "FSDP2": check_fsdp2}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    faults = {}
    for wrapper, check in CHECKS.items():
        for name, entry in LAYERS.items():
            try:
                check(entry)
                faults[wrapper, name] = None
            except Exception:
                faults[wrapper, name] = traceback.format_exc()
    torch.save(faults, folder / f"rank {rank}")
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down


@pytest.fixture(scope="module")
def faults_by_rank(tmp_path_factory):
    """One pair of processes serves every test, since starting them takes longer than all the checks."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"rank {rank}") for rank in range(2)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wrapper", CHECKS)
def test_two_ranks_train_as_one_process(wrapper, name, faults_by_rank):
    for faults in faults_by_rank:
        if faults[wrapper, name] is not None:
            pytest.fail(faults[wrapper, name], pytrace=False)
