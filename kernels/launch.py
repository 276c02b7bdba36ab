"""Launch a kernel, or only compile it, and the helpers for programmatic dependent launch (PDL).

With PDL, a kernel can start while the previous one still runs. It starts once every program of that one has called
`gdc_launch_dependents`, and `gdc_wait` then blocks until that one has finished. The rules are:

1. A kernel launched with `pdl_options(True)` must call `gdc_wait` before it writes anything, and before it reads
   anything that the previous kernel writes.
2. Most kernels begin with `gdc_wait_and_launch_dependents`. They let the next kernel start only after their own wait,
   so the next may read whatever was complete before them without waiting.
3. A kernel with DEFER_WAIT uses that: it works on such older data beside the previous kernel, and waits late.
4. Decode's short kernels let the next one start before their own wait, so that a run of them loads its weights ahead.
   The next may then read early only weights, and what was complete before the last kernel that kept rule 2.
5. A kernel with ready counters (`gemm/ready_counters.py`) waits on those, and writes only memory that no kernel in
   flight uses. One of its programs still calls `gdc_wait`, so that a wait for it covers the kernels before it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import triton
import triton.language as tl
from triton.runtime import KernelInterface

# Set by `warmup`.
compile_only: ContextVar[bool] = ContextVar("compile_only", default=False)


def launch(kernel: KernelInterface, *grid: int) -> Callable[..., object]:
    """Return `kernel[grid]`, except that during `warmup` the call only compiles."""
    return partial(kernel.run, grid=grid, warmup=compile_only.get())


def pdl_options(use_pdl: bool) -> dict[str, bool]:
    """Return the launch arguments that turn PDL on or off. Backends other than CUDA do not know `launch_pdl`."""
    return {"USE_PDL": True, "launch_pdl": True} if use_pdl else {"USE_PDL": False}


@triton.jit
def gdc_wait(ENABLED: tl.constexpr):
    """Wait until the previous kernel has finished and its writes are visible."""
    if ENABLED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def gdc_launch_dependents(ENABLED: tl.constexpr):
    """Let the next kernel start."""
    if ENABLED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def gdc_wait_and_launch_dependents(ENABLED: tl.constexpr):
    """Wait for the previous kernel, and then let the next one start."""
    gdc_wait(ENABLED)
    gdc_launch_dependents(ENABLED)


@triton.jit
def gdc_launch_dependents_and_wait(ENABLED: tl.constexpr):
    """Let the next kernel start, and then wait for the previous one. See rule 4."""
    gdc_launch_dependents(ENABLED)
    gdc_wait(ENABLED)
