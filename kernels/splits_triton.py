"""Finish a matmul whose depth was divided: sum the splits in order, and add the adapter and the bias."""

import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import follow, launch, overlapped
from .tiles import MOST_SPLITS, Chip, rank_block


@triton.jit
def _rows(matrix, row, column, rows, width):
    mask = (row < rows)[:, None] & (column < width)[None, :]
    return tl.load(matrix + row[:, None] * width + column[None, :], mask, other=0.0)


@triton.jit
def _splits(parts, row, column, rows, width, splits, SPLITS: tl.constexpr):
    """[rows, SPLITS, columns], an order in which Triton gives each thread all the splits of its elements.

    Given a load for each split, it would rearrange each for the tensor core before it issued the next.
    """
    split, row, column = tl.arange(0, SPLITS)[None, :, None], row[:, None, None], column[None, None, :]
    mask = (split < splits) & (row < rows) & (column < width)
    return tl.load(parts + (split * rows + row) * width + column, mask, other=0.0)


@triton.jit(do_not_specialize=["rows", "splits"])
def _sum_splits(
    parts, narrow, b, bias, low, out, rows, N, rank: tl.constexpr, splits,
    SPLITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program writes 16 rows by BLOCK_N columns."""
    n, row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * 16 + tl.arange(0, 16)
    if b is not None:
        b_tile = _rows(b, tl.arange(0, BLOCK_R), n, rank, N)  # Older than the splits, so it need not wait for them.
    follow(OVERLAP)
    if b is not None:
        lows = _splits(narrow, row, tl.arange(0, BLOCK_R), rows, rank, splits, SPLITS)
    total = tl.sum(_splits(parts, row, n, rows, N, splits, SPLITS), 1)
    if b is not None:
        for start in tl.static_range(0, rank, BLOCK_R):
            r = start + tl.arange(0, BLOCK_R)
            if start > 0:
                b_tile, lows = _rows(b, r, n, rank, N), _splits(narrow, row, r, rows, rank, splits, SPLITS)
            low_tile = tl.sum(lows, 1).to(b_tile.dtype)
            if low is not None:
                mask = (row < rows)[:, None] & (r < tl.where(tl.program_id(0) == 0, rank, 0))[None, :]
                tl.store(low + row[:, None] * rank + r[None, :], low_tile, mask)
            total = tl.dot(low_tile, b_tile, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, n < N, other=0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * N + n[None, :], total, (row < rows)[:, None] & (n < N)[None, :])


def sum_splits(
    parts: Tensor, narrow: Tensor | None, b: Tensor | None, bias: Tensor | None, low: Tensor | None, out: Tensor,
    chip: Chip,
) -> None:  # fmt: skip
    """`parts` is [splits, rows, out] and `narrow` [splits, rows, rank], in fp32. `low` gets the latter's sum."""
    (splits, rows, width), rank = parts.shape, 0 if b is None else b.shape[1]
    launch(_sum_splits, triton.cdiv(width, 64), triton.cdiv(rows, 16))(
        parts, narrow, b, bias, low, out, rows, width, rank, splits, MOST_SPLITS, 64, rank_block(rank),
        **overlapped(chip.hopper),
    )  # fmt: skip
