"""Writes api.md from the docstrings: python docs/make_api.py"""

import inspect
import re
import textwrap
from pathlib import Path

import sparsecl_kernels as sk

PAGE = Path(__file__).with_name("api.md")
MODULES = {"sk": sk, "sk.nn": sk.nn, "sk.functional": sk.functional, "sk.methods": sk.methods}
HEAD = """\
# API reference

This page is generated from the docstrings by `docs/make_api.py`. It assumes `import torch`,
`from torch import nn` and `import sparsecl_kernels as sk`. Everywhere, `density` is the share of the weights
that is kept, and `True` in a mask means kept.
"""
# torch documents these, and a module's own docstring says what calling it does.
INHERITED = {"forward", "extra_repr", "register_parameter"}


def signature(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    return "\n".join(textwrap.wrap(name + text, 80, subsequent_indent="    ", break_long_words=False))


def prose(documented):
    """A docstring as Markdown, with its examples fenced."""
    return re.sub(r"(?m)^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", inspect.getdoc(documented) or "")


def members(cls, described):
    """Its public methods and properties, but for those that an earlier class on the page has too."""
    shared = {}
    for name in sorted(set(dir(cls)) - INHERITED):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if name.startswith("_") or not getattr(function, "__module__", "").startswith(sk.__name__):
            continue
        if inspect.isfunction(function) and described.setdefault(function, cls) is not cls:
            shared.setdefault(described[function].__name__, []).append(f"`{name}`")
        elif inspect.isfunction(function):
            head = (
                name
                if isinstance(member, property)
                else " ".join(signature(name, getattr(cls, name)).split())
            )
            yield f"- `{head}`: " + textwrap.indent(prose(getattr(cls, name)), "  ").lstrip()
    for owner, names in shared.items():
        yield f"- As for `{owner}`: {', '.join(names)}."


def page():
    parts, described = [HEAD], {}
    for title, module in MODULES.items():
        parts.append(f"## `{title}`\n")
        for name in sorted(module.__all__, key=str.lower):
            public = getattr(module, name)
            if inspect.ismodule(public):
                continue
            parts.append(f"### `{name}`\n")
            is_class = inspect.isclass(public)
            if not (is_class and issubclass(public, Exception)):
                parts.append(f"```text\n{signature(f'{title}.{name}', public)}\n```\n")
            parts.append(prose(public) + "\n")
            if is_class and (listed := list(members(public, described))):
                parts.append("\n".join(listed) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
