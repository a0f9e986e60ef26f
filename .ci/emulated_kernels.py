"""The far end of emulated.py: runs the extension on copies of tensors, with the standard library alone."""

import ctypes
import pickle
import sys
from types import SimpleNamespace

DTYPES = ["float32", "bfloat16", "float16", "bool", "uint8", "int16", "int32", "int64"]


class Reference(int):
    """Stands for an object that stays here."""


class Memory:
    """As much of a tensor as the extension reads."""

    is_cpu = True

    def __init__(self, dtype, count, contiguous, content):
        self.name, self.count, self.contiguous = dtype, count, contiguous
        self.content = bytearray(content)

    @property
    def dtype(self):
        return sys.intern(self.name)

    def __float__(self):
        return ctypes.c_float.from_buffer(self.content).value

    def numel(self):
        return self.count

    def is_contiguous(self):
        return self.contiguous

    def data_ptr(self):
        return ctypes.addressof((ctypes.c_char * 0).from_buffer(self.content))


def serve(folder):
    sys.path.append(folder)
    dtypes = {name: sys.intern(f"torch.{name}") for name in DTYPES}
    sys.modules["torch"] = SimpleNamespace(get_num_threads=int, **dtypes)
    openmp, kept = ctypes.CDLL("libgomp.so.1"), []

    def found(arg):
        return kept[arg] if isinstance(arg, Reference) else arg

    while sys.stdin.buffer.peek():
        threads, function, args, memories = pickle.load(sys.stdin.buffer)
        openmp.omp_set_num_threads(threads)
        before = [bytes(memory.content) for memory in memories]
        try:
            result = found(function)(*map(found, args))
        except Exception as error:
            result = error
        if not isinstance(result, Exception | int | float | str | list | tuple | set | None):
            kept.append(result)
            result = Reference(len(kept) - 1)
        changes = [
            None if memory.content == old else bytes(memory.content)
            for memory, old in zip(memories, before, strict=True)
        ]
        pickle.dump((result, changes), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    from emulated_kernels import serve  # under the name that pickles use

    serve(sys.argv[1])
