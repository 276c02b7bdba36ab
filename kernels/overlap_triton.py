"""Let a kernel start while the one before it still runs, on chips with programmatic dependent launch.

A kernel that is launched with `launch_pdl` must call `wait` before it writes anything, or reads what its predecessor
writes. Most begin with `follow`. As they let the next one in only after waiting, that one may read at once whatever
was complete before them.
"""

import triton
import triton.language as tl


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
