"""Spares Triton's interpreter work that changes no result, which is about half of its time."""

from dataclasses import replace
from importlib.util import find_spec


def shed_overhead():
    if not find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It works out an overflow check for every integer operation, and then discards it unless `debug` is set.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # It patches triton.language again at every call of a device function. For ours, the launch has done that.
    patching_call = InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn.__module__.startswith("freqdg."):
            return function.rewrite()(*args, **kwargs)
        return patching_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call
