"""Let a grouped GEMM start on an expert as soon as the kernel before it has written that expert's rows.

A counter holds how many elements of one expert's rows are written. The writer adds to it with release semantics, and
the reader spins until it is complete, in place of the PDL wait. That cannot deadlock: under PDL the reader starts only
once every program of the writer has, and without PDL only once they have all ended.

Gluon can call `acquire` too. It is PTX, so it runs on NVIDIA GPUs only.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class ReadyCounters(NamedTuple):
    """A projection's int32 counters, each [E] or None. With `x`, its shrink needs `lora_shrunk` too."""

    x: Tensor | None = None
    lora_shrunk: Tensor | None = None
    out: Tensor | None = None


NO_COUNTERS = ReadyCounters()


@triton.jit
def acquire():
    """Order this thread's later loads after the counters that it has read."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
