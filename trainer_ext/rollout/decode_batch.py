"""The decode batch, in fixed buffers that a CUDA graph reads and advances with no word from the host."""

from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.kv_cache import BLOCK_SIZE, MAX_CASCADE_GROUP, AttentionMetadata
from ..kernels.recurrent.slots_ref import NO_SLOT
from .block_manager import PADDING_BLOCK, BlockManager
from .prefill_plan import PrefillPiece
from .sampler import IN_OUTPUT, IN_PROMPT
from .sequence import Sequence
from .upload import upload

MIN_TABLE_WIDTH = 2048  # Blocks. A wider table needs new graphs, so the first one covers 32,768 tokens.
MIN_CASCADE_TOKENS = 64  # A shorter prefix is quicker to read again than to merge in.


class CascadeGroup(NamedTuple):
    first: int
    size: int
    prefix_len: int


class _HostTable(NamedTuple):
    """A sequence's block table as an array. Converting every row's list at each load would take milliseconds."""

    block_table: list[int]
    array: np.ndarray


class _Row(NamedTuple):
    """One row's state, as it is uploaded. The defaults are those of a row that pads the batch."""

    previous_row: int = -1  # Where the device holds its last token, or -1 if that is `last_token`.
    last_token: int = 0
    seed: int = 0
    seq_len: int = 1
    prompt_len: int = 1
    is_active: int = 0
    prefix_len: int = 0
    slot: int = NO_SLOT


def block_table_tensor(tables: Collection[list[int] | np.ndarray], rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Return the tables as [rows, width] on the host."""
    array = np.full((rows, width), PADDING_BLOCK, np.int64)
    for row, table in zip(array, tables, strict=False):
        row[: len(table)] = table
    return torch.from_numpy(array).to(dtype)


def cascade_groups(sequences: list[Sequence], blocks: BlockManager) -> list[CascadeGroup]:
    """Find the runs of adjacent sequences that share their first blocks."""

    def shared_prefix(sequence: Sequence) -> tuple[int, int]:
        count = blocks.num_shared_blocks(sequence)
        return count, sequence.block_table[count - 1] if count else PADDING_BLOCK

    groups = []
    start = 0
    for (num_blocks, _), members in groupby(sequences, shared_prefix):
        run = list(members)
        for offset in range(0, len(run) - 1, MAX_CASCADE_GROUP):
            group = run[offset : offset + MAX_CASCADE_GROUP]
            prefix_len = num_blocks * BLOCK_SIZE
            # Their copies of the prompt's last block are equal, so the first one's serves them all.
            if all(each.prompt_ids is group[0].prompt_ids for each in group):
                prefix_len = max(prefix_len, len(group[0].prompt_ids) - 1)
            if prefix_len >= MIN_CASCADE_TOKENS:
                groups.append(CascadeGroup(start + offset, len(group), prefix_len))
        start += len(run)
    return groups


def _piece_groups(pieces: list[PrefillPiece], first: int) -> list[CascadeGroup]:
    """Return the groups among the rows of these pieces, from row `first` on. They share the tokens before the piece."""
    groups = []
    for piece in pieces:
        if piece.start >= MIN_CASCADE_TOKENS:
            for offset in range(0, piece.num_tokens - 1, MAX_CASCADE_GROUP):
                size = min(MAX_CASCADE_GROUP, piece.num_tokens - offset)
                groups.append(CascadeGroup(first + offset, size, piece.start))
        first += piece.num_tokens
    return groups


def _max_cascade_groups(size: int) -> int:
    """Return the groups that a batch launches programs for. Large batches seldom consist of pairs."""
    return max(1, size // 2 if size <= 16 else size // 3)


class DecodeBatch:
    """A decode step feeds each row its entry of `tokens`, and leaves the next token there.

    `sequences` fill the first rows of `size`. `seen` marks each row's tokens, if there is a penalty.
    `slots` has each row's state slot, until the row samples a stop token.

    Each token of `pieces` takes one of the next rows, for a single step. Attention then stores every row's key before
    it reads any, so such rows see each other as in a prefill.
    """

    def __init__(
        self,
        capacity: int,
        route_shape: tuple[int, int],
        penalized_vocab: int,
        id_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(capacity, *shape, dtype=dtype, device=device)

        self.tokens = zeros(torch.int64)
        self.seeds = zeros(torch.int64)
        self.seq_lens = zeros(torch.int32)
        self.prompt_lens = zeros(torch.int32)
        self.is_active = zeros(torch.int32)
        self.prefix_lens = zeros(torch.int32)
        self.slots = zeros(torch.int64)
        self.cascade_groups = zeros(torch.int32, 2)
        self.block_table = zeros(id_dtype, MIN_TABLE_WIDTH)
        self.cu_seqlens_q = torch.arange(capacity + 1, dtype=torch.int32, device=device)
        self.logprobs = zeros(torch.float32)
        self.routes = zeros(torch.int16, *route_shape)
        self.seen = zeros(torch.uint8, penalized_vocab) if penalized_vocab else None
        self.sequences: list[Sequence] = []
        self.pieces: list[PrefillPiece] = []
        self.size = 0
        self._tables: dict[Sequence, _HostTable] = {}

    @property
    def graph_key(self) -> tuple[int, bool]:
        """Batches with the same key launch the same kernels."""
        return self.size, bool(self.pieces)

    def clear(self) -> None:
        """Let go of the sequences."""
        self.sequences = []
        self.pieces = []
        self.size = 0
        self._tables = {}

    def widen(self, width: int) -> None:
        """Make room for `width` blocks in a row. Graphs that read the old table must be dropped."""
        self.block_table = self.block_table.new_zeros(len(self.block_table), 2 ** width.bit_length())

    def load(self, sequences: list[Sequence], size: int, blocks: BlockManager, pieces: list[PrefillPiece]) -> None:
        """Make these the batch, without waiting for the device. Sequences with steps in flight go on from there."""
        previous = {sequence: row for row, sequence in enumerate(self.sequences)}
        self.sequences = sequences
        self.pieces = pieces
        self.size = size
        if not size:
            return
        groups = (cascade_groups(sequences, blocks) + _piece_groups(pieces, len(sequences)))[
            : _max_cascade_groups(size)
        ]
        prefix_lens = {
            row: group.prefix_len for group in groups for row in range(group.first, group.first + group.size)
        }
        rows = [
            _Row(
                previous_row=previous.get(sequence, -1),
                last_token=(sequence.output_ids or sequence.prompt_ids)[-1],
                seed=sequence.seed,
                seq_len=sequence.num_tokens,
                prompt_len=len(sequence.prompt_ids),
                is_active=1,
                prefix_len=prefix_lens.get(row, 0),
                slot=sequence.slot,
            )
            for row, sequence in enumerate(sequences)
        ]
        self._tables = {sequence: self._host_table(sequence) for sequence in sequences}
        tables = [table.array for table in self._tables.values()]
        for prefill, start, end in pieces:
            tables += [self._host_table(prefill.sequence).array] * (end - start)
            for seq_len, token in enumerate(prefill.token_ids[start:end], start + 1):
                rows.append(
                    _Row(last_token=token, seq_len=seq_len, is_active=1, prefix_len=prefix_lens.get(len(rows), 0))
                )
        state = _Row(*self._upload(torch.from_numpy(np.array(rows + [_Row()] * (size - len(rows)), np.int64))).T)
        previous_rows: Tensor = state.previous_row  # type: ignore[assignment]
        self.tokens[:size] = torch.where(previous_rows < 0, state.last_token, self.tokens[previous_rows])
        self.seeds[:size] = state.seed
        self.seq_lens[:size] = state.seq_len
        self.prompt_lens[:size] = state.prompt_len
        self.is_active[:size] = state.is_active
        self.prefix_lens[:size] = state.prefix_len
        has_stopped = (previous_rows >= 0) & (self.slots[previous_rows] == NO_SLOT)  # The host may not know yet.
        self.slots[:size] = torch.where(has_stopped, NO_SLOT, state.slot)
        spans = [(group.first, group.size) for group in groups] + [(0, 0)] * (size - len(groups))
        self.cascade_groups[:size] = self._upload(torch.tensor(spans))
        width = max(map(len, tables), default=1)
        self.block_table[:size, :width] = self._upload(block_table_tensor(tables, size, width, self.block_table.dtype))
        if self.seen is not None:
            self.seen[:size] = self.seen[previous_rows] * (previous_rows >= 0)[:, None]
            for row, sequence in enumerate(sequences):
                if sequence not in previous:
                    for token_ids, mark in ((sequence.prompt_ids, IN_PROMPT), (sequence.output_ids, IN_OUTPUT)):
                        self.seen[row].index_fill_(0, self._upload(torch.tensor(token_ids, dtype=torch.int64)), mark)

    def attention_metadata(self) -> AttentionMetadata:
        return AttentionMetadata(
            block_table=self.block_table[: self.size],
            seq_lens=self.seq_lens[: self.size],
            cu_seqlens_q=self.cu_seqlens_q[: self.size + 1],
            max_query_len=1,
            cascade_groups=self.cascade_groups[: _max_cascade_groups(self.size)],
            prefix_lens=self.prefix_lens[: self.size],
            independent_rows=not self.pieces,
        )

    def _host_table(self, sequence: Sequence) -> _HostTable:
        """A running sequence's list only grows, and after a preemption it has another."""
        table = self._tables.get(sequence)
        if table and table.block_table is sequence.block_table and len(table.array) == len(sequence.block_table):
            return table
        return _HostTable(sequence.block_table, np.array(sequence.block_table, np.int64))

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.tokens.device)
