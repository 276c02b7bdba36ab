"""What the two kernels of the skinny GEMM share. These functions work on scalars, so Gluon can call them too."""

import triton
import triton.language as tl


@triton.jit
def choose(values, index):
    """Return `values[index]`, for a tuple of scalars and an index that is known only at run time."""
    chosen = values[0]
    for other in tl.static_range(1, len(values)):
        chosen = tl.where(index == other, values[other], chosen)
    return chosen


@triton.jit
def find_projection(widths, BLOCK_N: tl.constexpr):
    """Return this program's projection, its first column there, that projection's in the output, and all the columns.

    The grid's second axis counts the N blocks of one projection after another.
    """
    first_n = tl.program_id(1) * BLOCK_N
    index = 0
    out_offset = 0
    out_width = widths[0]
    for earlier in tl.static_range(len(widths) - 1):
        padded_width = (widths[earlier] + BLOCK_N - 1) // BLOCK_N * BLOCK_N
        is_past = (index == earlier) & (first_n >= padded_width)
        index += is_past.to(tl.int32)
        first_n -= tl.where(is_past, padded_width, 0)
        out_offset += tl.where(is_past, widths[earlier], 0)
        out_width += widths[earlier + 1]
    return index, first_n, out_offset, out_width
