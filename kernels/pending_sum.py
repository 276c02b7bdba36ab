"""`PendingSum`: a result that is still in parts. In decode the kernel that reads it adds them, which saves a launch."""

from typing import NamedTuple

import torch
from torch import Tensor


class PairRouting(NamedTuple):
    """Which rows make up each token's output, in a layer of experts. Pairs whose id is not an expert's have no row."""

    topk_ids: Tensor  # [T, top_k]
    topk_weights: Tensor | None  # [T, top_k]
    pair_rows: Tensor | None  # [T * top_k]: each pair's row, or -1. None if the rows are in the pairs' order.
    num_experts: int


class PendingSum(NamedTuple):
    """A row is the sum of its partial sums over K, in `dtype`. With `routing`, a token is the weighted sum of rows."""

    partials: Tensor  # [splits, rows, ...]
    dtype: torch.dtype
    routing: PairRouting | None = None

    @property
    def num_tokens(self) -> int:
        return self.partials.shape[1] if self.routing is None else len(self.routing.topk_ids)
