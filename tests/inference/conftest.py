import pytest

from sparsecl_kernels.compress.fuse import programs


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that `fuse` rewrites during the test."""
    seen, rewrite = [], programs.rewrite

    def recording(graph, *arguments):
        seen.append(graph)
        return rewrite(graph, *arguments)

    monkeypatch.setattr(programs, "rewrite", recording)
    return seen
