"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

from dataclasses import replace
from unittest import mock

from triton.runtime import interpreter

_launch, _patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang


def _launch_patching_once(*args, **kwargs):
    """Triton patches its whole language again at each call of a helper. Once a module is enough."""
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = _patch_language(function)
        return patched[function.__module__]

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        return _launch(*args, **kwargs)


def speed_up():
    interpreter.GridExecutor.__call__ = _launch_patching_once
    # Each integer sum is done twice, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
