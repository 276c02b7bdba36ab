"""How kernels are launched: for real or only to compile them, and on some chips while the one before still runs.

A kernel that is launched with `launch_pdl` must call `wait` before it writes anything, or reads what its predecessor
writes. Most begin with `follow`. As they let the next one in only after waiting, that one may read at once whatever
was complete before them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import triton
import triton.language as tl

compile_only: ContextVar[bool] = ContextVar("compile_only", default=False)
# After each launch, it is given a quicker function for the same launch, and that function's arguments.
listener: ContextVar[Callable[[Any, list[Any]], None] | None] = ContextVar("listener", default=None)


def launch(kernel: Any, *grid: int) -> Callable[..., None]:
    run = partial(kernel.run, grid=grid, warmup=compile_only.get())
    if not (listen := listener.get()):
        return run

    def heard(*arguments: Any, **options: Any) -> None:
        compiled = run(*arguments, **options)  # The interpreter gives None.
        named = [options[name] for name in kernel.arg_names[len(arguments) :]]
        listen(compiled[(*grid, 1, 1)[:3]] if compiled else run, [*arguments, *named])

    return heard


@triton.jit
def wait(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def follow(OVERLAP: tl.constexpr):
    wait(OVERLAP)
    admit_next(OVERLAP)


def overlapped(on: bool) -> dict[str, bool]:
    """The launch options. Other backends do not know `launch_pdl`."""
    return {"OVERLAP": True, "launch_pdl": True} if on else {"OVERLAP": False}
