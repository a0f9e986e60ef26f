import copy

import pytest
import torch

import sparsecl_kernels as sk

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)
RULES = {"activation_threshold": 3, "matching_threshold": 2, "new_synapses": 4}
RATES = {"initial": 0.3, "increment": 0.15, "punishment": 0.11}


@pytest.mark.parametrize(("cells", "segments", "synapses"), [(2, 3, 5), (11, 14, 5), (3, 70, 33)])
def test_steps_equal_the_references_bit_for_bit(device, cells, segments, synapses):
    """The reference learns for a while first. A GPU then takes many steps, and the interpreter a few."""
    memory = sk.methods.TemporalMemory(21, cells, segments=segments, synapses=synapses, **RULES, **RATES)
    steps = 600 if device.type == "cuda" else 5
    codes = torch.rand(4, 21) < 0.22
    stream = codes[torch.arange(30 + steps) % 4] ^ (torch.rand(30 + steps, 21) < 0.05)
    with sk.use_backend("reference"):
        memory(stream[:30])
    ours = copy.deepcopy(memory).to(device)
    for learns, piece in (True, stream[30:-1]), (False, stream[-1:]):
        with sk.use_backend("reference"):
            want = memory.train(learns)(piece), memory.predictive_cells(), memory.state_dict()
        got = ours.train(learns)(piece.to(device)), ours.predictive_cells(), ours.state_dict()
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)
