"""Builds csrc/ into one extension module an instruction set.

Separate modules keep each variant's symbols apart, so the linker can never hand an AVX-512 copy of an
inline function to an older CPU.
"""

import os
import sys
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": []}
# Only the kernels that multiply integers are built again for these.
INT8_EXTENSIONS = {}
INT8_SOURCES = ["int8/*.cpp", "attention/*.cpp", "epilogue.cpp", "parallel.cpp"]
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}
    INT8_EXTENSIONS = {
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512_vnni": [*AVX512, "-mavx512vnni", "-mavx512vbmi", "-mavx512vbmi2"],
    }
elif sysconfig.get_platform() == "linux-aarch64":  # on macOS, the baseline has the dot product
    INT8_EXTENSIONS = {"dotprod": ["-march=armv8.2-a+dotprod"]}

LINK = ["-lgomp", "-pthread", "-Wl,--version-script=csrc/exports.map"] if sys.platform == "linux" else []
# CPython's own -fwrapv keeps the compiler from widening 32-bit loop counters.
OPTIMISE = ["-O3", "-fno-wrapv", "-ffp-contract=fast", "-fno-math-errno"]

if os.environ.get("SPARSECL_SANITIZE"):
    # AddressSanitizer catches what the checks that are left out would, and they double the time to compile.
    SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize=null,pointer-overflow,object-size,vptr"]
    OPTIMISE += [*SANITIZE, "-fno-sanitize-recover=all", "-Og", "-g1"]
    OPTIMISE += ["--param=asan-instrumentation-with-call-threshold=0"]
    LINK += SANITIZE

# These hold no kernel and all of pybind11, so they are compiled once, for any CPU, and go into each module.
BINDINGS = sorted(map(str, Path("csrc/python").glob("*.cpp")))


def extension(name, flags, sources=("**/*.cpp",)):
    paths = {str(path) for pattern in sources for path in Path("csrc").glob(pattern)}
    return Pybind11Extension(
        f"sparsecl_kernels._cpu_{name}",
        sorted(paths - set(BINDINGS)),
        depends=sorted([*map(str, Path("csrc").rglob("*.h")), *BINDINGS]),
        include_dirs=["csrc"],
        extra_compile_args=[*OPTIMISE, "-Wall", *flags],
        extra_link_args=LINK,
        cxx_std=17,
    )


class BuildApart(build_ext):
    """Gives each module its own folder of objects, since all come from the same sources."""

    def build_extensions(self):
        plain = extension("baseline", [])
        self.bindings = self.compiler.compile(
            BINDINGS,
            self.build_temp,
            include_dirs=plain.include_dirs,
            extra_postargs=plain.extra_compile_args,
        )
        super().build_extensions()

    def build_extension(self, ext):
        shared = self.build_temp
        self.build_temp = os.path.join(shared, ext.name)
        ext.extra_objects = self.bindings
        ext.extra_compile_args += ["-include", self.precompile(ext.extra_compile_args)]
        super().build_extension(ext)
        self.build_temp = shared

    def precompile(self, flags):
        """GCC and Clang both take HEADER.gch in place of a HEADER that is named by `-include`."""
        self.mkpath(self.build_temp)
        header = self.copy_file("csrc/precompiled.h", self.build_temp)[0]
        self.spawn(
            [*self.compiler.compiler_so_cxx, *flags, "-x", "c++-header", header, "-o", f"{header}.gch"]
        )
        return header


with ParallelCompile("MAX_JOBS"):
    setup(
        ext_modules=[
            *(extension(name, flags) for name, flags in INSTRUCTION_SETS.items()),
            *(extension(name, flags, INT8_SOURCES) for name, flags in INT8_EXTENSIONS.items()),
        ],
        cmdclass={"build_ext": BuildApart},
    )
