import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """Each swap of layers searches the heap for optimisers, and these tests make hundreds."""
    gc.freeze()
    yield
    gc.unfreeze()
