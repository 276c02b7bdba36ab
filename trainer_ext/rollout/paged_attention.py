"""The engine's attention backend, and what a KV cache block holds for a model."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..kernels.attention.kv_cache import AttentionMetadata, KVCachePool, LayerCacheSpec
from ..kernels.sparse_attention.operands import IndexCacheSpec
from ..layers.attention import softmax_scale
from ..layers.indexer import INDEXER_INPUTS, select_in_cache
from ..layers.mla import AbsorbedWeight
from ..layers.overrides import HFModule
from ..models.inspection import is_batch_invariant
from ..models.latent_cache import absorbed_weights
from ..models.probe import trace_attention
from ..platforms import attention_ops


@dataclass(frozen=True)
class KVCacheSpec:
    """Each layer's part of a block, and the weights of the MLA layers whose cache holds the latent.

    `route_shape` is MoE layers and top-k, or zeros if routes cannot be recorded. `indexers` are the parts that hold the
    keys of sparse attention's indexers, by layer.
    """

    layers: dict[int, LayerCacheSpec]
    absorbed: dict[int, AbsorbedWeight]
    route_shape: tuple[int, int]
    indexers: dict[int, IndexCacheSpec]
    batch_invariant: bool = False

    @property
    def block_bytes(self) -> int:
        return sum(part.nbytes for parts in (self.layers, self.indexers) for part in parts.values())

    @classmethod
    def of(cls, model: PreTrainedModel, cache_dtype: torch.dtype | None) -> "KVCacheSpec":
        """Find the spec by running one token. `cache_dtype` is by default that of the activations."""
        trace = trace_attention(model)
        # The update expands MLA's latent. Absorbing the weights instead rounds at other places.
        absorbed = {} if is_batch_invariant(model) else absorbed_weights(model)
        layers = {}
        offset = 0
        for index, (num_kv_heads, key_dim, value_dim, dtype) in trace.shapes.items():
            if index in absorbed:
                _, value_dim, nope_dim = absorbed[index].to_latent.shape
                num_kv_heads = 1
                key_dim -= nope_dim
            layers[index] = LayerCacheSpec(
                offset, num_kv_heads, key_dim, value_dim, cache_dtype or dtype, index in absorbed
            )
            offset += layers[index].nbytes
        indexers = {}
        for index, part in trace.indexers.items():
            indexers[index] = replace(part, offset=offset)
            offset += part.nbytes
        return cls(layers, absorbed, trace.route_shape or (0, 0), indexers, is_batch_invariant(model))


@dataclass(frozen=True)
class PagedAttention:
    """Stores each layer's keys and values in the pool, and attends over it."""

    spec: KVCacheSpec
    pool: KVCachePool
    metadata: AttentionMetadata

    def __call__(self, module: HFModule, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        scale = softmax_scale(query, options)
        absorbed = self.spec.absorbed.get(module.layer_idx)
        if absorbed:
            query = absorbed.project_query(module, query)
        selection = None
        if INDEXER_INPUTS in options:
            selection = select_in_cache(module, options, self.pool, self.spec.indexers[module.layer_idx], self.metadata)
        output = attention_ops.paged_attention(query.device, self.spec.batch_invariant)(
            query,
            key.to(query.dtype),
            value,
            self.pool,
            self.spec.layers[module.layer_idx],
            self.metadata,
            scale,
            window=options.get("sliding_window"),
            sinks=options.get("s_aux"),
            softcap=options.get("softcap"),
            selection=selection,
        )
        return absorbed.project_output(module, output) if absorbed else output
