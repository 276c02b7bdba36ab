"""Run the model over the paged KV cache: chunked prefill, and decode steps that are replayed from CUDA graphs."""

import threading
import warnings
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..cuda_graphs.capture import GraphCapturer, Replay
from ..kernels.attention.kv_cache import AttentionMetadata, KVCachePool
from ..kernels.int_math import cdiv
from ..kernels.recurrent.slots_ref import NO_SLOT
from ..layers.decoder_layer import FusedAddNorm
from ..layers.expert_group import ExpertGroup
from ..layers.forward_batch import UNFORCED, ForwardBatch, stack_routes
from ..layers.lm_head import LMHead
from ..log import log_once
from ..models.probe import run_backbone
from .block_manager import PADDING_BLOCK, BlockManager, Prefill
from .decode_batch import DecodeBatch, block_table_tensor
from .paged_attention import KVCacheSpec, PagedAttention
from .prefill_plan import PrefillLimits, PrefillPiece, plan_prefill
from .rollout_model import LayerRunner, RolloutModel
from .sampler import IN_OUTPUT, sample, sample_batch_invariant
from .sequence import SamplingParams, Sequence
from .state_slots import DecodeRecurrence, PrefillRecurrence, SlotPool
from .upload import upload

# A decode batch is padded to the next of these sizes, each of which has a graph.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
MAX_NUM_SEQS = CAPTURE_SIZES[-1]
PIGGYBACK_SIZE_STEP = 64  # A batch with prefill pieces is padded to a multiple of this, so that few graphs serve all.


@dataclass(frozen=True)
class Launch:
    """Decode steps that may still be running. Tokens, log-probs and routes arrive as [rows, steps, ...].

    The rows are those of `sequences`, and then the tokens of `pieces`.
    """

    sequences: list[Sequence]
    pieces: list[PrefillPiece]
    tokens: Tensor
    logprobs: Tensor
    routes: Tensor
    done: torch.cuda.Event | None

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()


@dataclass(frozen=True)
class Bindings:
    """What a runner works on during one rollout.

    `slots` is None for a model with no recurrent layer. `fused_layers` run through `FusedAddNorm` in decode.
    """

    model: RolloutModel
    head: LMHead
    pool: KVCachePool
    slots: SlotPool | None
    fused_layers: list[nn.Module]
    prefill_runner: LayerRunner | None


class ModelRunner:
    """The buffers and graphs of one model with one set of sampling parameters.

    It outlives a rollout, and holds no reference to the model or the KV cache, so both can be freed.
    """

    def __init__(
        self, spec: KVCacheSpec, params: SamplingParams, batch: DecodeBatch, group: ExpertGroup, use_graphs: bool
    ) -> None:
        self.spec = spec
        self.params = params
        self.batch = batch
        self.group = group
        self.use_graphs = use_graphs
        self.device = batch.tokens.device
        self.pool_address = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.stop_token_ids = torch.tensor(params.stop_token_ids, dtype=torch.int64, device=self.device)
        self.graphs: dict[tuple[int, bool], Replay] = {}
        self.capturer: GraphCapturer | None = None
        # Held by whatever may capture a graph, and by a thread that must not meet a capture.
        self.capture_lock = threading.RLock()

    def prefill(self, bindings: Bindings, prefills: list[Prefill], limits: PrefillLimits) -> list[list[Tensor]]:
        """Fill the sequences' blocks and slots, and return each one's new routes on the host.

        It waits for the device only at the end, so the host launches these forwards while earlier work still runs.
        """
        pool = bindings.pool
        routes: dict[Sequence, list[Tensor]] = {prefill.sequence: [] for prefill in prefills}
        stages = [(stage, list(stage.chunks(limits))) for stage in plan_prefill(prefills)]
        num_forwards = sum(len(chunks) for _, chunks in stages)
        num_fillers = self.group.all_reduce_max(num_forwards) - num_forwards
        for stage, chunks in stages:
            for source, target in stage.block_copies:
                pool.block(target).copy_(pool.block(source))
            for source, target in stage.slot_copies:
                assert bindings.slots
                bindings.slots.copy(source, target)
            for chunk in chunks:
                for piece, new_routes in zip(chunk, self._prefill_chunk(bindings, chunk), strict=True):
                    routes[piece.prefill.sequence].append(new_routes)
        # A rank with more to prefill needs this one's experts meanwhile.
        filler = Prefill(Sequence((0,), 0, 1, block_table=[PADDING_BLOCK]), (0,))
        for _ in range(num_fillers):
            self._prefill_chunk(bindings, [PrefillPiece(filler, 0, 1)])
        if num_forwards and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return list(routes.values())

    def load(self, sequences: list[Sequence], blocks: BlockManager, pieces: list[PrefillPiece]) -> None:
        """Make these the decode batch. NCCL needs every rank to capture the same graph at the same step."""
        size = self.group.all_reduce_max(len(sequences) + sum(piece.num_tokens for piece in pieces))
        holders = sequences + [piece.prefill.sequence for piece in pieces]
        width = self.group.all_reduce_max(max((len(each.block_table) for each in holders), default=0))
        if width > self.batch.block_table.shape[1]:
            if self.graphs:
                torch.cuda.synchronize(self.device)
            self.graphs = {}
            self.capturer = None
            self.batch.widen(width)
        if self.use_graphs and pieces:
            size = cdiv(size, PIGGYBACK_SIZE_STEP) * PIGGYBACK_SIZE_STEP
        elif self.use_graphs and size:
            size = next(each for each in CAPTURE_SIZES if each >= size)
        self.batch.load(sequences, size, blocks, pieces)

    def launch(self, bindings: Bindings, steps: int) -> Launch:
        """Start `steps` decode steps on the batch, without waiting for them."""
        batch = self.batch
        num_rows = len(batch.sequences) + sum(piece.num_tokens for piece in batch.pieces)
        results = []
        for _ in range(steps):
            if batch.graph_key in self.graphs:
                self.graphs[batch.graph_key]()
            elif self.use_graphs:
                with self.capture_lock:
                    self._decode_and_capture(bindings)
            else:
                self._decode(bindings)
            results.append([each[:num_rows].clone() for each in (batch.tokens, batch.logprobs, batch.routes)])
        for sequence in batch.sequences:
            sequence.num_in_flight += steps
        done = torch.cuda.Event() if batch.tokens.is_cuda else None
        tokens, logprobs, routes = (
            torch.stack(by_step, 1).to("cpu", non_blocking=done is not None) for by_step in zip(*results, strict=True)
        )
        if done:
            done.record()
        return Launch(batch.sequences, batch.pieces, tokens, logprobs, routes, done)

    def _prefill_chunk(self, bindings: Bindings, chunk: list[PrefillPiece]) -> tuple[Tensor, ...]:
        lengths = [piece.num_tokens for piece in chunk]
        tables = [piece.prefill.sequence.block_table for piece in chunk]
        # Triton would compile another kernel for a stride that is no multiple of 16.
        width = cdiv(max(map(len, tables)), 16) * 16
        metadata = AttentionMetadata(
            block_table=self._upload(block_table_tensor(tables, len(chunk), width, self.batch.block_table.dtype)),
            seq_lens=self._upload(torch.tensor([piece.end for piece in chunk], dtype=torch.int32)),
            cu_seqlens_q=self._upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)),
            max_query_len=max(2, *lengths),  # 1 would select the decode path.
        )
        recurrence = None
        if bindings.slots:
            targets = [piece.prefill.sequence.slot for piece in chunk]
            sources = [slot if piece.start else NO_SLOT for slot, piece in zip(targets, chunk, strict=True)]
            recurrence = PrefillRecurrence.build(bindings.slots, lengths, sources, targets, self.device)
        batch = ForwardBatch(
            PagedAttention(self.spec, bindings.pool, metadata),
            recurrence,
            latent_layers=self.spec.absorbed,
            forced_routes=self._known_routes(chunk, lengths),
            lora_weights=bindings.model.lora_weights,
            layer_runner=bindings.prefill_runner,
        )
        token_ids = torch.tensor([token for prefill, start, end in chunk for token in prefill.token_ids[start:end]])
        positions = torch.cat([torch.arange(piece.start, piece.end) for piece in chunk])
        inputs = {"input_ids": self._upload(token_ids[None]), "position_ids": self._upload(positions[None])}
        with self.capture_lock:
            run_backbone(bindings.model.base, batch, **inputs)
        routes = stack_routes(batch.routes.used) if all(self.spec.route_shape) else torch.empty(len(token_ids), 0, 0)
        return routes.to(bindings.model.route_dtype).to("cpu", non_blocking=self.device.type == "cuda").split(lengths)

    def _known_routes(self, chunk: list[PrefillPiece], lengths: list[int]) -> Tensor | None:
        """Return the routes of the tokens that ran before, in an earlier turn or before a preemption."""
        if not any(routes.numel() for piece in chunk for routes in piece.prefill.sequence.routes):
            return None
        forced = torch.full((sum(lengths), *self.spec.route_shape), UNFORCED, dtype=torch.int16)
        for target, (prefill, start, end) in zip(forced.split(lengths), chunk, strict=True):
            if prefill.sequence.routes:
                known = torch.cat(prefill.sequence.routes)[start:end]
                target[: len(known)] = known
        return self._upload(forced)

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    def _decode(self, bindings: Bindings) -> None:
        state = self.batch
        rows = slice(state.size)
        tokens = state.tokens[rows]
        seq_lens = state.seq_lens[rows]
        is_masked = self.use_graphs and self.group.size == 1
        batch = ForwardBatch(
            PagedAttention(self.spec, bindings.pool, state.attention_metadata()),
            DecodeRecurrence(bindings.slots, state.slots[rows]) if bindings.slots else None,
            latent_layers=self.spec.absorbed,
            padding_mask=state.is_active[rows, None] == 0 if is_masked else None,
            is_decode=True,
            lora_weights=bindings.model.lora_weights,
            layer_runner=FusedAddNorm(bindings.fused_layers) if bindings.fused_layers else None,
        )
        positions = (seq_lens - 1).long()
        output = run_backbone(bindings.model.base, batch, input_ids=tokens[None], position_ids=positions[None])
        hidden = output.last_hidden_state[0]
        seen = None if state.seen is None else state.seen[rows]
        draw = self.params, state.seeds[rows], seq_lens - state.prompt_lens[rows], seen
        if bindings.head.batch_invariant:
            sampled, logprobs = sample_batch_invariant(bindings.head, hidden, *draw)
        else:
            sampled, logprobs = sample(bindings.head.logits(hidden), *draw)
        state.logprobs[rows] = logprobs
        if seen is not None:
            seen.scatter_(1, sampled[:, None], IN_OUTPUT)
        if all(self.spec.route_shape):
            state.routes[rows] = stack_routes(batch.routes.used)
        if bindings.slots and self.params.stop_token_ids:
            # The next turn goes on from this state, so the steps that are already launched must leave it alone.
            state.slots[rows].masked_fill_((sampled[:, None] == self.stop_token_ids).any(1), NO_SLOT)
        # Padding rows stay on token 0, in the first slot of the padding block.
        tokens.copy_(sampled * state.is_active[rows])
        seq_lens += state.is_active[rows]

    def _decode_and_capture(self, bindings: Bindings) -> None:
        """Run a step eagerly, which compiles the kernels and shows whether the model syncs, and then capture one."""
        debug_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._decode(bindings)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        if sync := next((each for each in caught if "called a synchronizing" in str(each.message)), None):
            place = f"{sync.filename}:{sync.lineno}"
            log_once(f"Decoding without CUDA graphs, which is slower: the model waits for the GPU at {place}.")
            self.use_graphs = False
            return
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # During a capture, the allocator cannot give its cache back to make room.
        self.capturer = self.capturer or GraphCapturer(self.device)
        with self.capturer.capture() as graph_break:
            self._decode(bindings)
            self.graphs[self.batch.graph_key] = graph_break(last=True)
