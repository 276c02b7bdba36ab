"""What the three kernels of the skinny GEMM share. The JIT functions work on scalars, so Gluon can call them too."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import next_power_of_2
from ..operands import Projection, Weight
from ..quant.quant_ref import SCALE_BLOCKS
from .grouped import fp8_scale_block

MAX_SPLITS = 8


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


def scale_block(weight: Weight) -> tuple[int, int]:
    """Return the rows and columns of one scale. FP8's usual block stays, so that a narrow projection still merges."""
    is_usual = weight.format != "fp8" or weight.block == SCALE_BLOCKS["fp8"]
    return weight.block if is_usual else fp8_scale_block(weight)


def projection_arguments(projections: Sequence[Projection]) -> dict[str, Any]:
    """Return the arguments that describe the projections to any of the kernels."""
    weights = [each.weight for each in projections]
    first = weights[0]
    # A projection without an adapter gets another's, with a rank of 0.
    some_lora = next((each.lora for each in projections if each.lora), None)
    loras = [each.lora or some_lora for each in projections] if some_lora else []
    ranks = tuple(each.lora_rank for each in projections)
    is_4_bit = first.format.endswith("fp4")
    return {
        "weight_ptrs": tuple(each.data.view(torch.int32) if is_4_bit else each.data for each in weights),
        "scale_ptrs": None if first.scale is None else tuple(each.scale for each in weights),
        "global_scale_ptrs": None if first.global_scale is None else tuple(each.global_scale for each in weights),
        "bias_ptrs": None if projections[0].bias is None else tuple(each.bias for each in projections),
        "lora_a_ptrs": tuple(lora.a for lora in loras) or None,
        "lora_b_ptrs": tuple(lora.b for lora in loras) or None,
        "lora_scales": tuple(float(lora.scale) for lora in loras) or None,
        "ranks": ranks,
        "widths": tuple(weight.shape[1] for weight in weights),
        "K": first.shape[2],
        "WEIGHT_PARTS": first.parts,
        "BLOCK_R": max(16, next_power_of_2(max(ranks))),
    }


def new_partials(x: Tensor, num_splits: int, m: int, widths: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return the output. A single split is the result itself, in `dtype` or else in that of `x`."""
    return x.new_empty(num_splits, m, sum(widths), dtype=dtype if num_splits == 1 else torch.float32)
