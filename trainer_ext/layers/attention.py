"""Attention over packed sequences."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ..kernels.attention.varlen import VarlenMetadata
from ..platforms import attention_ops
from .indexer import INDEXER_INPUTS, PackedIndexer
from .overrides import HFModule


def softmax_scale(query: Tensor, options: dict[str, Any]) -> float:
    return options.get("scaling") or query.shape[-1] ** -0.5


@dataclass(frozen=True)
class VarlenAttention:
    """The update's attention backend."""

    metadata: VarlenMetadata
    batch_invariant: bool = False

    @cached_property
    def indexer(self) -> PackedIndexer:
        return PackedIndexer(self.metadata)

    def __call__(self, module: HFModule, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        # Under autocast, RoPE can leave the query and the key in fp32.
        return attention_ops.varlen_attention(
            query.to(value.dtype),
            key.to(value.dtype),
            value,
            self.metadata,
            softmax_scale(query, options),
            options.get("sliding_window"),
            options.get("dropout") or 0.0,
            options.get("s_aux"),
            options.get("softcap"),
            self.indexer.key_mask(module, options) if INDEXER_INPUTS in options else None,
            self.batch_invariant,
        )
