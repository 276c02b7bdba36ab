"""QK-norm and rotary position embedding (RoPE) in plain PyTorch: the reference for `rope.py`."""

from typing import NamedTuple

import torch
from torch import Tensor


class QKNorm(NamedTuple):
    """The frozen RMSNorm of each query head and each key head. The weights are [head_dim]."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, qk_norm: QKNorm | None) -> tuple[Tensor, Tensor]:
    """Apply the optional norm and then RoPE to [T, heads, head_dim]. `cos` and `sin` are [T, head_dim].

    A head's first half is rotated with its second (NeoX style).
    """
    query_weight, key_weight, eps = qk_norm or (None, None, 0.0)
    return _rotate(query, cos, sin, query_weight, eps), _rotate(key, cos, sin, key_weight, eps)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
    x = heads.to(torch.promote_types(heads.dtype, torch.float32))
    if norm_weight is not None:
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * norm_weight
    x1, x2 = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-x2, x1], -1) * sin[:, None]).to(heads.dtype)
