"""Start to bring global memory into L2, without waiting for it. It is PTX, so it runs on NVIDIA GPUs only."""

import triton
import triton.language as tl

CACHE_LINE_BYTES = tl.constexpr(128)


@triton.jit
def prefetch_lines(ptrs):
    """Prefetch the cache line at each pointer."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ptrs.to(tl.int64)], tl.int32, False, 1)
