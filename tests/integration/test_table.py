import sparsecl_kernels as sk

from .layers import LAYERS


def test_every_public_layer_is_in_the_table():
    public = {name for name, kind in vars(sk.nn).items() if isinstance(kind, type)}
    public.remove("ShardedWideLinear")  # it needs a process group of its own
    assert public <= {name.partition("-")[0] for name in LAYERS}
