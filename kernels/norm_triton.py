"""The RMS norm for decode, where a launch that overlaps the one before it saves half the time. torch's is the twin."""

import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import follow, launch, overlapped
from .tiles import Chip


@triton.jit
def _rms_norm(x, addend, total, weight, out, width, epsilon, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * width + column, column < width
    follow(OVERLAP)
    row, gains = tl.load(x + at, mask, other=0.0).to(tl.float32), tl.load(weight + column, mask)
    if addend is not None:
        # Rounded before the norm, as the update's is.
        rounded = (row + tl.load(addend + at, mask, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask)
        row = rounded.to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * gains.to(tl.float32), mask)


def _norm(x: Tensor, addend: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float, chip: Chip) -> Tensor:
    out, width = x.new_empty(x.shape), len(weight)
    launch(_rms_norm, x.numel() // width)(
        x.contiguous(), addend, total, weight, out, width, epsilon, triton.next_power_of_2(width), num_warps=8,
        **overlapped(chip.hopper),
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, chip: Chip) -> Tensor:
    """Without gradients."""
    return _norm(x, None, None, weight, epsilon, chip)


def sum_and_norm(x: Tensor, addend: Tensor, weight: Tensor, epsilon: float, chip: Chip) -> tuple[Tensor, Tensor]:
    """`x + addend` and its norm."""
    total = x.new_empty(x.shape)
    return total, _norm(x, addend.contiguous(), total, weight, epsilon, chip)
