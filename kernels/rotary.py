"""An optional RMS norm and the rotary embedding of queries and keys: the twin of `rotary_triton.py`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Norms(NamedTuple):
    """Frozen weights over a head's width."""

    query: Tensor
    key: Tensor
    epsilon: float


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: Norms | None) -> tuple[Tensor, Tensor]:
    """For [tokens, heads, width] and angles of [tokens, width]. A head's first half pairs with its second."""

    def turned(heads: Tensor, side: int) -> Tensor:
        x = heads.to(torch.promote_types(heads.dtype, torch.float32))
        if norms:
            x = x * (x.square().mean(-1, keepdim=True) + norms.epsilon).rsqrt() * norms[:2][side]
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(heads.dtype)

    return turned(query, 0), turned(key, 1)
