import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import sparsecl_kernels as sk

# In backticks, as in `(..., in)`, or in words: "of the weight's shape", "a scalar".
SHAPE = re.compile(r"`\(|[sS]hape|scalar")
PUBLIC = {
    name: getattr(module, name)
    for module in (sk, sk.functional, sk.nn, sk.methods)
    for name in module.__all__
}


def own_members(cls):
    """The public methods and properties that this package defines, as functions, with their classes."""
    for base in cls.__mro__:
        if base.__module__.startswith(sk.__name__):
            for name, member in vars(base).items():
                function = getattr(member, "fget", getattr(member, "__func__", member))
                if not name.startswith("_") and inspect.isfunction(function):
                    yield base, name, function


def docstrings(name, public):
    """Each name, its function or class, and the docstring that explains it. An override may inherit one."""
    yield name, public, public.__doc__
    for base, member, function in own_members(public) if inspect.isclass(public) else ():
        text = inspect.getdoc(getattr(base, member))
        if member == "forward":  # a module's docstring says what calling it does
            text = f"{public.__doc__} {function.__doc__}"
        yield f"{(public if member == 'forward' else base).__name__}.{member}", function, text


def handles_tensors(function):
    """Data sets and state dicts hold tensors of any shape."""
    types = map(str, function.__annotations__.values()) if inspect.isfunction(function) else ()
    return any(
        re.search("Tensor|Winners", each) and not re.search("Dataset|Mapping|dict", each) for each in types
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_with_shapes(name):
    found = list(docstrings(name, PUBLIC[name]))
    assert not [each for each, _, text in found if not text]
    assert not [
        each for each, function, text in found if handles_tensors(function) and not SHAPE.search(text)
    ]


@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if ">>>" in (public.__doc__ or "")])
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "sk": sk}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs/make_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/make_api.py"
