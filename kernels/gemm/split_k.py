"""The split-K GEMM, for a dense layer with too few rows to fill the GPU.

The grouped GEMM writes an fp32 partial sum for each split of K. A second kernel adds them in a fixed order, without
atomics, and applies the LoRA expand and the bias.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv
from ..launch import gdc_wait_and_launch_dependents, launch, pdl_options
from ..operands import DeviceInfo, Projection, Weight
from ..quant.quant import QuantizedActivations
from .config import SPLIT_ALIGNMENT, GemmConfig, lora_block_r
from .grouped import grouped_gemm
from .lora_shrink import shrink_launch

# The reduction holds all splits of an element in one thread's registers.
MAX_SPLITS = 8
# K is split until there are about this many programs for each SM.
PROGRAMS_PER_SM = 2
REDUCE_BLOCK_M = 16
REDUCE_BLOCK_N = 64


@cache
def _shrink_config(rank: int, itemsize: int) -> GemmConfig:
    """Return the config of the LoRA shrink: the smallest M tile, for the most programs."""
    return shrink_launch(GemmConfig(16, 64, 128, num_warps=4, num_stages=3), rank, itemsize).config


@triton.jit
def _load_tile(matrix_ptr, rows, columns, num_rows, num_columns):
    """Load a tile of a contiguous matrix, with zeros outside it."""
    mask = (rows < num_rows)[:, None] & (columns < num_columns)[None, :]
    return tl.load(matrix_ptr + rows[:, None] * num_columns + columns[None, :], mask, other=0.0)


@triton.jit
def _load_partials(partials_ptr, rows, columns, num_rows, num_columns, num_splits, MAX_SPLITS: tl.constexpr):
    """Load a tile of every split at once, as [rows, MAX_SPLITS, columns].

    In that order, Triton gives each thread all the splits of its elements. Given a load for each split, it would
    rearrange each for the tensor core before it issued the next.
    """
    splits = tl.arange(0, MAX_SPLITS)[None, :, None]
    rows = rows[:, None, None]
    columns = columns[None, None, :]
    mask = (splits < num_splits) & (rows < num_rows) & (columns < num_columns)
    return tl.load(partials_ptr + (splits * num_rows + rows) * num_columns + columns, mask, other=0.0)


@triton.jit(do_not_specialize=["M", "num_splits"])
def _split_k_reduce_kernel(
    partials_ptr,  # fp32 [num_splits, M, N]
    shrink_partials_ptr,  # fp32 [num_splits, M, RANK], or None for no LoRA
    lora_b_ptr,  # [RANK, N], or None for no LoRA
    bias_ptr,  # [N], or None
    lora_shrunk_ptr,  # Optional output, [M, RANK]: the sum of the shrink's partials
    out_ptr,  # [M, N]
    M,
    N,
    num_splits,
    RANK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute `sum(partials) + sum(shrink_partials) @ lora_b + bias`.

    Grid: (N blocks, M blocks). One program writes BLOCK_M rows by BLOCK_N columns.
    PDL: waits after its first load of `lora_b`, which is older than the partials.
    """
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    if lora_b_ptr is not None:
        b = _load_tile(lora_b_ptr, tl.arange(0, BLOCK_R), offs_n, RANK, N)
    gdc_wait_and_launch_dependents(USE_PDL)
    if lora_b_ptr is not None:
        # Issued here, so that it is in flight together with the next load.
        shrink_partials = _load_partials(
            shrink_partials_ptr, rows, tl.arange(0, BLOCK_R), M, RANK, num_splits, MAX_SPLITS
        )
    acc = tl.sum(_load_partials(partials_ptr, rows, offs_n, M, N, num_splits, MAX_SPLITS), 1)
    if lora_b_ptr is not None:
        for r_start in tl.static_range(0, RANK, BLOCK_R):
            offs_r = r_start + tl.arange(0, BLOCK_R)
            if r_start > 0:
                b = _load_tile(lora_b_ptr, offs_r, offs_n, RANK, N)
                shrink_partials = _load_partials(shrink_partials_ptr, rows, offs_r, M, RANK, num_splits, MAX_SPLITS)
            shrunk = tl.sum(shrink_partials, 1).to(b.dtype)
            if lora_shrunk_ptr is not None:
                # Every N block has the same values, and the first stores them.
                mask = (rows < M)[:, None] & (offs_r < tl.where(tl.program_id(0) == 0, RANK, 0))[None, :]
                tl.store(lora_shrunk_ptr + rows[:, None] * RANK + offs_r[None, :], shrunk, mask)
            acc = tl.dot(shrunk, b, acc, input_precision="ieee")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, offs_n < N, other=0.0).to(tl.float32)[None, :]
    tl.store(out_ptr + rows[:, None] * N + offs_n[None, :], acc, (rows < M)[:, None] & (offs_n < N)[None, :])


def _k_per_split(m: int, n: int, k: int, config: GemmConfig, device_info: DeviceInfo) -> int:
    """Return how much of K one program sums."""
    num_tiles = cdiv(m, config.block_m) * cdiv(n, config.block_n)
    num_splits = min(MAX_SPLITS, max(1, PROGRAMS_PER_SM * device_info.num_sms // num_tiles))
    return cdiv(k, num_splits * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT


def split_k_gemm(
    x: Tensor,
    projection: Projection,
    out: Tensor,
    config: GemmConfig,
    device_info: DeviceInfo,
    *,
    x_fp8: QuantizedActivations | None,
    lora_shrunk: Tensor | None,
) -> None:
    """Fill `out` [M, N] with a dense projection of `x` [M, K], and `lora_shrunk` [M, R] if it is given."""
    weight, lora, bias = projection
    m, n = out.shape
    k = x.shape[1]
    k_per_split = _k_per_split(m, n, k, config, device_info)
    num_splits = cdiv(k, k_per_split)
    partials = x.new_empty(num_splits, m, n, dtype=torch.float32)
    grouped_gemm(x, weight, partials, None, config, device_info, x_fp8=x_fp8, k_per_split=k_per_split)
    rank = projection.lora_rank
    shrink_partials = None
    if lora:
        shrink_partials = partials.new_empty(num_splits, m, rank)
        grouped_gemm(
            x,
            Weight(lora.a),
            shrink_partials,
            None,
            _shrink_config(rank, x.itemsize),
            device_info,
            out_scale=lora.scale,
            k_per_split=k_per_split,
            defer_wait=True,
        )
    launch(_split_k_reduce_kernel, cdiv(n, REDUCE_BLOCK_N), cdiv(m, REDUCE_BLOCK_M))(
        partials_ptr=partials,
        shrink_partials_ptr=shrink_partials,
        lora_b_ptr=lora.b if lora else None,
        bias_ptr=bias,
        lora_shrunk_ptr=lora_shrunk,
        out_ptr=out,
        M=m,
        N=n,
        num_splits=num_splits,
        RANK=rank,
        MAX_SPLITS=MAX_SPLITS,
        BLOCK_M=REDUCE_BLOCK_M,
        BLOCK_N=REDUCE_BLOCK_N,
        BLOCK_R=lora_block_r(rank),
        **pdl_options(device_info.hopper),
    )
