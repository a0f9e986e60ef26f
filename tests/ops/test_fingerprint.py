import pytest
import torch

from sparsecl_kernels.ops.fingerprint import fingerprint_of, is_only, reference


@pytest.mark.parametrize("count", [0, 1, 37, (1 << 20) + 5])
def test_every_back_end_gives_the_same_fingerprint(device, count):
    words = torch.randint(-(2**62), 2**62, (count,))
    tensors = [words.short(), words.int(), words, torch.tensor(7)]
    assert fingerprint_of([each.to(device) for each in tensors]).cpu().equal(reference.fingerprint(tensors))


def test_a_saved_fingerprint_keeps_its_meaning():
    bits = fingerprint_of([torch.arange(-5, 5, dtype=torch.int32), torch.tensor([2**40])])[:32]
    assert sum(int(bit) << place for place, bit in enumerate(bits)) == 0x472CD059


def test_any_changed_bit_or_swapped_pair_shows():
    words = torch.randint(2**31, (20,), dtype=torch.int32)
    own = fingerprint_of([words])
    changed = [words ^ (torch.arange(20) % 3 == 1).int() << bit for bit in range(32)] + [words.roll(1)]
    assert not any(is_only(own + 1e-6 * fingerprint_of([each]), own) for each in changed)
