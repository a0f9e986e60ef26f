"""Writes the extension's stub from the built module: python -m tests.runtime.stub && ruff format"""

import keyword
import re
import textwrap
from pathlib import Path

from sparsecl_kernels.runtime.extension import kernels

ROOT = Path(__file__).parents[2]
STUB = ROOT / "sparsecl_kernels/_cpu.pyi"
SOURCE = "\n".join(path.read_text("utf-8") for path in sorted((ROOT / "csrc").rglob("*.cpp")))
HEAD = """\
# What each build of the extension holds. Written by tests/runtime/stub.py.
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

Buffer: TypeAlias = Tensor | None
"""
PLAINER = {
    r'typing\.Annotated\[(.*?), "FixedSize\(\d+\)"\]': r"\1",
    r"typing\.SupportsInt( \| typing\.SupportsIndex)?": "int",
    r"typing\.SupportsFloat( \| typing\.SupportsIndex)?": "float",
    r"torch\.Tensor \| None": "Buffer",
    r"(\w+(\.|::))+(\w+)": r"\3",
}


def signature_of(function):
    """The types of its parameters and of its result, from the first line of its docstring."""
    line = function.__doc__.partition("\n")[0]
    for pattern, plain in PLAINER.items():
        line = re.sub(pattern, plain, line)
    parameters, result = re.fullmatch(r"\w*\((.*)\) -> (.*)", line).groups()
    return re.split(r"(?:^|, )\w+: ", parameters)[1:], result


def parameter_names(name, count):
    """Those of the C++ function, unless it is a lambda or has another name."""
    for parameters in re.findall(rf"^\w\S* {name}\((.*?)\) {{", SOURCE, re.M | re.S):
        names = re.findall(r"(\w+)(?:,|$)", re.sub(r"<.*?>", "", parameters))
        if len(names) == count:
            return [each + "_" * keyword.iskeyword(each) for each in names]
    return [f"arg{index}" for index in range(count)]


def method(name, function, bound):
    types, result = signature_of(function)
    typed = [f"{each}: {kind}" for each, kind in zip(parameter_names(name, len(types)), types, strict=True)]
    parameters = ["self", *typed[bound:]]
    return f"def {name}({', '.join(parameters)}{', /' * (len(parameters) > 1)}) -> {result}: ..."


def members(owner):
    for name, value in sorted(vars(owner).items()):
        if isinstance(value, property):
            yield f"@property\ndef {name}(self) -> {signature_of(value.fget)[1]}: ..."
        elif name.startswith("_") and not (name == "__init__" and value.__doc__.startswith(name)):
            continue
        elif isinstance(value, type):
            yield class_text(name, value)
        elif callable(value):
            yield method(name, value, bound=isinstance(owner, type))
        else:
            yield f"{name}: {type(value).__name__}"


def class_text(name, owner):
    return f"class {name}:\n" + textwrap.indent("\n".join(members(owner)), "    ")


def stub_text():
    return f"{HEAD}\n{class_text('Kernels', kernels())}\n"


if __name__ == "__main__":
    STUB.write_text(stub_text(), "utf-8")
