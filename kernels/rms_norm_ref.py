"""RMSNorm in plain PyTorch: the reference for `rms_norm.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .pending_sum import PendingSum


class Norm(NamedTuple):
    """An RMSNorm over the last dimension, or over each run of `group_size` values in it.

    It scales by `weight` if there is one, or by `1 + weight` if `zero_centered`. It computes in fp32 and rounds once.
    """

    weight: Tensor | None
    eps: float
    zero_centered: bool = False
    group_size: int | None = None


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Return the norm of `x`, in its dtype."""
    weight = norm.weight
    if not norm.zero_centered and norm.group_size is None and (weight is None or weight.dtype == x.dtype):
        return torch.rms_norm(x, x.shape[-1:], weight, norm.eps)
    size = norm.group_size or x.shape[-1]
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, size))
    y = torch.rms_norm(groups, [size], None, norm.eps).flatten(-2)
    if weight is not None:
        y = y * (1 + weight.to(y.dtype) if norm.zero_centered else weight)
    return y.to(x.dtype)


class BlockOutput(NamedTuple):
    """What a block adds to the residual, and how.

    The sum is `(residual + post_norm(branch_norm(x) + other_branch) * multiplier) * scale`, rounded after each step.
    Any part but `x` may be missing. The norms are plain: they have a weight, no groups, and are not zero-centered.
    """

    x: Tensor | PendingSum
    branch_norm: Norm | None = None
    other_branch: Tensor | None = None
    post_norm: Norm | None = None
    scale: Tensor | None = None  # [1]
    multiplier: float | None = None


def add_to_residual(residual: Tensor, output: BlockOutput) -> Tensor:
    x = output.x
    assert isinstance(x, Tensor), "only the kernel takes a pending sum"
    if output.branch_norm:
        x = rms_norm(x, output.branch_norm)
    if output.other_branch is not None:
        x = x + output.other_branch
    if output.post_norm:
        x = rms_norm(x, output.post_norm)
    if output.multiplier is not None:
        x = x * output.multiplier
    total = residual + x
    return total if output.scale is None else (total * output.scale).to(total.dtype)
