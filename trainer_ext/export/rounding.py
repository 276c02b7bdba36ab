"""Stochastic rounding of merged weights. Rounding to nearest erases a change below half of the dtype's spacing."""

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.int_math import cdiv

# The workspace is a few fp32 copies of this many values, which stay in the CPU's cache.
CHUNK_VALUES = 2**18


def seeded_generator(key: str) -> torch.Generator:
    """Return the random stream of one tensor, which does not depend on the order in which tensors are written."""
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round fp32 `values` to one of their two neighbors in `dtype`, so that the mean is the value itself."""
    if dtype.itemsize >= values.itemsize:
        return values.to(dtype)
    round_chunk = _round_to_bf16 if dtype == torch.bfloat16 else _round_to_fp16
    result = torch.empty(values.shape, dtype=dtype)
    for exact, rounded in zip(values.flatten().split(CHUNK_VALUES), result.view(-1).split(CHUNK_VALUES), strict=True):
        rounded.copy_(round_chunk(exact, generator))
    return result


def _round_to_bf16(exact: Tensor, generator: torch.Generator) -> Tensor:
    """Add 16 random bits below bf16's last one, and truncate: bf16 is the upper half of fp32."""
    # One draw gives the bits of four values. Drawing takes most of a merge's time.
    draws = torch.empty(cdiv(len(exact), 4), dtype=torch.int64).random_(-(2**63), None, generator=generator)
    bits = draws.view(torch.uint16)[: len(exact)].to(torch.int32).add_(exact.contiguous().view(torch.int32))
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def _round_to_fp16(exact: Tensor, generator: torch.Generator) -> Tensor:
    nearest = exact.half()
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error.half()))
    chance = torch.rand(exact.shape, generator=generator) * (other.float() - nearest).abs()
    return torch.where(chance < error.abs(), other, nearest)


@dataclass
class RoundingNoise:
    """Sums, over the weights that an adapter changes, of the squares of its change and of the rounding error."""

    count: int = 0
    change: float = 0.0
    error: float = 0.0

    def add(self, base: Tensor, exact: Tensor, rounded: Tensor) -> None:
        self.count += exact.numel()
        self.change += torch.dist(exact, base).item() ** 2
        self.error += torch.dist(exact, rounded.float()).item() ** 2

    def describe(self, dtype: torch.dtype) -> str:
        """Return a sentence that sets the noise beside the adapter's change."""
        if not self.change:
            return "The adapter changes no weight."
        change = f"The adapter changes its weights by {math.sqrt(self.change / self.count):.2e} (root mean square)."
        if not self.error:
            return f"{change} Rounding adds no noise."
        return (
            f"{change} Stochastic rounding to {str(dtype).removeprefix('torch.')} adds"
            f" {math.sqrt(self.error / self.count):.2e} of noise, {math.sqrt(self.error / self.change):.2g} times as"
            " much. --dtype float32 adds none."
        )
