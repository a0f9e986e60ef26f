import pytest

import sparsecl_kernels as sk


def pytest_runtest_setup(item):
    words = ("convnet", "resnet", "ResNet", "no_random_number", "left_as_it_was")
    if not hasattr(sk.nn, "SparseConv2d") and any(word in item.name for word in words):
        pytest.skip("there is no sparse convolution yet")
