"""The RMS norm for decode, where a launch that overlaps the one before it saves half the time. torch's is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import follow, launch, overlapped
from .tiles import Chip


@triton.jit
def _rms_norm(x, weight, out, width, epsilon, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * width + column, column < width
    follow(OVERLAP)
    row, gains = tl.load(x + at, mask, other=0.0).to(tl.float32), tl.load(weight + column, mask)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * gains.to(tl.float32), mask)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, chip: Chip) -> Tensor:
    """Without gradients."""
    x, width = x.contiguous(), len(weight)
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    launch(_rms_norm, x.numel() // width)(x, weight, out, width, epsilon, block, num_warps=8, **overlapped(chip.hopper))
    return out
