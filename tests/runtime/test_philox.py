import pytest
import torch

from sparsecl_kernels.runtime.philox import draw_seed, philox, random_words, uniform

# Philox4x32-10 in the known-answer file of Random123 (Salmon, Moraes, Dror and Shaw): counter, key, output.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_known_answers(counter, key, output):
    seed = torch.tensor(key, dtype=torch.uint32).view(torch.int64)[0]
    assert [int(word) for word in philox(list(torch.tensor(counter)), seed)] == output


def test_the_words_of_a_counter_lie_64_elements_apart():
    assert random_words(torch.tensor(0), 256)[::64].tolist() == KNOWN_ANSWERS[0][2]


def test_the_mapping_from_seed_to_words_never_changes():
    words = random_words(torch.tensor(0x0123456789ABCDEF), 1000)
    golden = [0xB850222E, 0xADCA1466, 0x340E94E7, 0xC58CB04B, 0x5E52C2E5, 0xA8B04CC9, 0xFDF96312]
    assert words[[0, 1, 63, 64, 255, 256, 999]].tolist() == golden


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257])
def test_a_word_does_not_depend_on_the_count(count):
    seed = torch.tensor(5)
    assert torch.equal(random_words(seed, count), random_words(seed, 600)[:count])


def test_uniform_values_fill_the_open_interval_evenly():
    values = uniform(torch.tensor(1), 100_000).sort().values
    assert 0 < values[0] < values[-1] < 1
    assert (values - torch.linspace(0, 1, len(values))).abs().max() < 0.0062  # Kolmogorov's 0.1% level


def test_seeds_follow_torchs_generator():
    torch.manual_seed(3)
    first, second = draw_seed("cpu"), draw_seed("cpu")
    torch.manual_seed(3)
    assert draw_seed("cpu") == first != second
