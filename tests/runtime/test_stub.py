import ast

import pytest

from sparsecl_kernels.runtime.extension import available_instruction_sets, cap_instruction_set

from .stub import STUB, stub_text


@pytest.mark.parametrize("name", available_instruction_sets())
def test_the_stub_matches_the_built_module(name):
    with cap_instruction_set(name):
        built, shipped = (ast.unparse(ast.parse(text)) for text in (stub_text(), STUB.read_text("utf-8")))
    assert shipped == built, "run: python -m tests.runtime.stub && ruff format"
