"""Start to bring global memory into L2, without waiting for it. These are PTX, so they run on NVIDIA GPUs only."""

import triton
import triton.language as tl

CACHE_LINE_BYTES = tl.constexpr(128)


@triton.constexpr_function
def _lines_for(num_bytes):
    return triton.next_power_of_2(triton.cdiv(num_bytes, CACHE_LINE_BYTES.value))


@triton.jit
def prefetch_lines(ptrs):
    """Prefetch the cache line at each pointer."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ptrs.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def _row_starts(ptr, first_row, num_rows, row_bytes, ROWS: tl.constexpr):
    return ptr.to(tl.pointer_type(tl.int8)) + tl.minimum(first_row + tl.arange(0, ROWS), num_rows - 1) * row_bytes


@triton.jit
def prefetch_rows(ptr, first_row, num_rows, row_bytes, first_byte, ROWS: tl.constexpr, BYTES: tl.constexpr):
    """Prefetch BYTES of each of ROWS rows, and nothing past the matrix's last row or column."""
    offsets = tl.minimum(tl.arange(0, _lines_for(BYTES)) * CACHE_LINE_BYTES, BYTES - 1)
    offsets = tl.minimum(first_byte + offsets, row_bytes - 1)
    prefetch_lines(_row_starts(ptr, first_row, num_rows, row_bytes, ROWS)[:, None] + offsets[None, :])


@triton.jit
def prefetch_rows_in_bulk(ptr, first_row, num_rows, row_bytes, first_byte, ROWS: tl.constexpr, BYTES: tl.constexpr):
    """Do the same with one instruction a row, on Hopper. Addresses and sizes are multiples of 16 bytes."""
    starts = _row_starts(ptr, first_row, num_rows, row_bytes, ROWS) + first_byte
    size = tl.minimum(BYTES, row_bytes - first_byte)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [starts, size], tl.int32, False, 1
    )
