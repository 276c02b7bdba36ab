"""The layout of the paged KV cache, and the metadata that attention over it needs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..quant.quant_ref import E4M3

BLOCK_SIZE = 16  # Tokens in a KV cache block, as in vLLM.
MAX_CASCADE_GROUP = 8  # With 8 query heads to a KV head, this many sequences fill one tile of 64 rows.


def block_id_dtype(device: torch.device) -> torch.dtype:
    """Return the type of a block table. A host's allocations can be terabytes apart."""
    return torch.int64 if device.type == "cpu" else torch.int32


@dataclass(frozen=True)
class LayerCacheSpec:
    """One layer's part of every block, from byte `offset`.

    It holds keys [BLOCK_SIZE, num_kv_heads, key_dim], then values, then for an FP8 cache their fp32 scales
    [2, BLOCK_SIZE, num_kv_heads]. In MLA the key is the RoPE part and the value is the latent, which also serves as
    the rest of the key. A query is then as wide as both.
    """

    offset: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    is_mla: bool = False

    @property
    def section_bytes(self) -> tuple[int, int, int]:
        """The sizes of the keys, the values and the scales."""
        vectors = BLOCK_SIZE * self.num_kv_heads
        scales = 2 * vectors * torch.float32.itemsize if self.dtype == E4M3 else 0
        return vectors * self.key_dim * self.dtype.itemsize, vectors * self.value_dim * self.dtype.itemsize, scales

    @property
    def nbytes(self) -> int:
        return sum(self.section_bytes)


@dataclass
class KVCachePool:
    """The memory of the blocks, in chunks that need not be adjacent.

    Block i lies at `base + i * block_bytes`, so ids may be negative and have gaps. Kernels read `base` from the
    one-element tensor `address`, which lets a CUDA graph outlive the pool. `chunks` maps each chunk's first id to its
    [blocks, block_bytes] bytes.
    """

    block_bytes: int
    address: Tensor
    base: int = 0
    chunks: dict[int, Tensor] = field(default_factory=dict)

    def add_chunk(self, memory: Tensor) -> range:
        """Make blocks of a flat byte tensor, and return their ids. Up to a block's bytes are lost to alignment."""
        if not self.chunks:
            self.base = memory.data_ptr()
            self.address.fill_(self.base)
        skipped = (self.base - memory.data_ptr()) % self.block_bytes
        first = (memory.data_ptr() + skipped - self.base) // self.block_bytes
        count = (len(memory) - skipped) // self.block_bytes
        if abs(first) + count > torch.iinfo(block_id_dtype(memory.device)).max:
            return range(0)
        self.chunks[first] = memory[skipped : skipped + count * self.block_bytes].view(count, self.block_bytes)
        return range(first, first + count)

    def block(self, block_id: int) -> Tensor:
        """Return a view of one block's bytes."""
        first = max(first for first in self.chunks if first <= block_id)
        return self.chunks[first][block_id - first]


class KeySelection(NamedTuple):
    """Which keys each query may see, by groups of `group_size` consecutive positions.

    `groups` is contiguous int32 [tokens, count]: complete groups in ascending order, and then the incomplete one at
    the query's end, which may be empty. A query that has fewer than `count` complete groups lists 0, 1, 2, ...
    """

    groups: Tensor
    group_size: int


@dataclass(frozen=True)
class AttentionMetadata:
    """The sequences of one forward over the KV cache. Tensors are int32, and `block_table` is `block_id_dtype`.

    Sequence i brings the tokens `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, and has `seq_lens[i]` with them.
    `block_table[i]` lists its blocks in order. A `max_query_len` of 1 selects the decode path.

    Decode may use cascade attention. `cascade_groups` [groups, 2] then lists runs of up to MAX_CASCADE_GROUP sequences,
    by first index and count, whose first tokens are the same and are read once. `prefix_lens[i]` is the number of
    those tokens, and 0 for a sequence in no group.

    `independent_rows` says of a decode step that no sequence reads the key that another one brings. Attention then
    stores the keys and values itself, which saves a launch.
    """

    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    max_query_len: int
    cascade_groups: Tensor | None = None
    prefix_lens: Tensor | None = None
    independent_rows: bool = False
