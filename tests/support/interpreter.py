"""Spare Triton's interpreter work that has no effect, which is about half of its time."""

from dataclasses import replace
from functools import cache


def skip_idle_work():
    from triton.runtime import interpreter

    # It computes every integer sum again in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language at each call of a device function, though a patch lasts until the launch ends.
    patch = interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
