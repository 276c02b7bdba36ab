"""The rollout engine: continuous batching on the trainer's own weights. `session.open_engine` makes one."""

from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .block_manager import BlockManager, Prefill
from .model_runner import Bindings, Launch, ModelRunner
from .prefill_plan import PrefillLimits, PrefillPiece, plan_piggyback
from .scheduler import Scheduler
from .sequence import SamplingParams, Sequence

STEPS_PER_LAUNCH = 4  # Graphs run this many decode steps before the host looks for sequences that have stopped.
# Prefill tokens that may join one decode step. It reads every expert anyway, so they add little to its time.
MAX_PIGGYBACK_TOKENS = 128


@dataclass
class EngineStats:
    """Running totals, to which several engines can add. Prefill's tokens are either computed or `cached_tokens`."""

    decode_steps: int = 0
    decoded_rows: int = 0
    prefill_tokens: int = 0
    cached_tokens: int = 0

    @property
    def mean_batch_size(self) -> float:
        return self.decoded_rows / max(1, self.decode_steps)

    @property
    def prefix_cache_hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prefill_tokens)


class Engine:
    """`add` sequences, and call `step` while `has_unfinished`. Under expert parallel, all ranks step together.

    With CUDA graphs the device stays one launch ahead of the host, so that it never waits. A sequence may therefore
    decode a few tokens past its end, which are dropped. After a stop token they no longer change its recurrent states.

    With graphs and a cache that lasts over turns, short prefills are piggybacked: their tokens join the decode steps.
    """

    def __init__(
        self,
        runner: ModelRunner,
        params: SamplingParams,
        bindings: Bindings,
        blocks: BlockManager,
        prefill_limits: PrefillLimits,
        max_num_seqs: int,
        record_routes: bool,
        stats: EngineStats,
    ) -> None:
        self.runner = runner
        self.params = params
        self.bindings = bindings
        self.blocks = blocks
        self.prefill_limits = prefill_limits
        self.record_routes = record_routes and all(runner.spec.route_shape)
        self.scheduler = Scheduler(blocks, max_num_seqs, STEPS_PER_LAUNCH)
        self.launches: deque[Launch] = deque()
        self.stats = stats
        self.num_generated = 0
        # For each piggybacked prefill that has not been read to its end, the routes of its pieces so far.
        self._piggybacked: dict[Sequence, list[Tensor]] = {}

    @property
    def piggyback_room(self) -> int:
        """How many uncached tokens the next `step` can take with no prefill forward."""
        return STEPS_PER_LAUNCH * self._piggyback_chunk()

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Adjacent ones with the same `prompt_ids` object read their prompt together in decode."""
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """End a sequence with the tokens that it has, and free its blocks."""
        if sequence.finish_reason is None:
            sequence.finish_reason = "abort"
            sequence.ended_by_host = True
            self._remove(sequence)

    def has_unfinished(self) -> bool:
        return self.runner.group.any(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Sequence]:
        """Admit and prefill what fits, launch a few decode steps, and return the sequences that have finished."""
        runner = self.runner
        scheduler = self.scheduler
        finished = []
        tables_change = scheduler.needs_blocks()
        if tables_change and not scheduler.extend():
            # The steps in flight may free blocks, and a sequence can be preempted only once they are read.
            finished += self._read_launches(keep=0)
            while not scheduler.extend():
                scheduler.preempt()
        prefills = scheduler.admit()
        num_earlier = len(self.launches)
        num_steps = self._piggyback(prefills)
        needs_forward = bool(prefills) and not num_steps
        batch = self._decode_batch()
        has_changed = tables_change or prefills or runner.batch.pieces or batch != runner.batch.sequences
        new_routes: list[list[Tensor]] = []
        if runner.group.any(has_changed):
            new_routes = runner.prefill(self.bindings, prefills if needs_forward else [], self.prefill_limits)
            if needs_forward and self._piggybacked:  # These prefills may hit blocks whose routes are still in a launch.
                finished += self._read_launches(keep=0)
                num_earlier = 0
                batch = self._decode_batch()
            runner.load(batch, self.blocks, [])
        self.stats.prefill_tokens += sum(len(prefill.token_ids) for prefill in prefills)
        self.stats.cached_tokens += sum(prefill.num_cached for prefill in prefills)
        max_steps = (STEPS_PER_LAUNCH if runner.use_graphs else 1) - num_steps
        if runner.batch.size and max_steps > 0:
            steps = min([max_steps, *(sequence.steps_left for sequence in batch)])
            self._launch(-runner.group.all_reduce_max(-steps) if runner.use_graphs else 1)
        if needs_forward:  # Only now, so that the device is busy meanwhile.
            for prefill, routes in zip(prefills, new_routes, strict=True):
                self._store_routes(prefill, routes)
        return finished + self._read_launches(keep=len(self.launches) - num_earlier if runner.use_graphs else 0)

    def _decode_batch(self) -> list[Sequence]:
        batch = [sequence for sequence in self.scheduler.running if sequence.steps_left]
        if self.blocks.cache_finished:
            # Turns start in any order, and cascade attention needs the sequences that share blocks side by side.
            batch.sort(key=lambda sequence: sequence.block_table)
        return batch

    def _launch(self, steps: int) -> None:
        self.launches.append(self.runner.launch(self.bindings, steps))
        self.stats.decode_steps += steps
        self.stats.decoded_rows += steps * len(self.runner.batch.sequences)

    def _piggyback_chunk(self) -> int:
        """Return the prefill tokens that one decode step can take.

        It pays only where a step replays a graph, and a forward does not. A recurrence and an indexer take one token
        of a sequence at a time, and expert parallel ranks step together.
        """
        runner = self.runner
        if not (runner.use_graphs and self.blocks.cache_finished):
            return 0
        if self.bindings.slots or runner.spec.indexers or runner.group.size > 1:
            return 0
        return min(MAX_PIGGYBACK_TOKENS, self.scheduler.max_num_seqs - len(self.scheduler.running))

    def _piggyback(self, prefills: list[Prefill]) -> int:
        """Run all the prefills within decode steps, and return how many were launched: none if they need a forward."""
        chunk_size = self._piggyback_chunk()
        # Nothing is copied between these steps, so a partial block that is not filled yet is computed again.
        prefills = [
            replace(each, hits=each.hits[:-1], copy_after=None) if each.copy_after else each for each in prefills
        ]
        num_tokens = sum(len(prefill.token_ids) - prefill.num_cached for prefill in prefills)
        if not (0 < num_tokens <= STEPS_PER_LAUNCH * chunk_size and all(map(_may_piggyback, prefills))):
            return 0
        pool = self.bindings.pool
        for prefill in prefills:
            self._piggybacked[prefill.sequence] = []
            if prefill.copy_before:
                pool.block(prefill.copy_before.target).copy_(pool.block(prefill.copy_before.source))
        unfilled = {prefill.sequence for prefill in prefills}
        chunks = plan_piggyback(prefills, chunk_size)
        for pieces in chunks:
            unfilled -= {piece.prefill.sequence for piece in pieces if piece.is_last}
            self.runner.load([each for each in self._decode_batch() if each not in unfilled], self.blocks, pieces)
            self._launch(1)
        return len(chunks)

    def _kept(self, routes: Tensor) -> Tensor:
        """Return [..., layers, top_k] routes as they are stored: empty, unless they are to be recorded."""
        if self.record_routes:
            return routes.to(self.bindings.model.route_dtype, copy=True)  # A copy leaves the pinned buffer for reuse.
        return routes.new_empty(*routes.shape[:-2], 0, 0, dtype=torch.uint8)

    def _store_routes(self, prefill: Prefill, computed: list[Tensor]) -> None:
        """Give a prefilled sequence, and what it has added to the cache, the routes of its tokens."""
        sequence = prefill.sequence
        no_tokens = torch.empty(0, *self.runner.spec.route_shape)
        cached = [hit.routes for hit in prefill.cached if hit.routes is not None]
        assert len(cached) == len(prefill.cached), "a hit's own prefill comes before it"
        routes = torch.cat([self._kept(no_tokens), *cached, *map(self._kept, computed)])
        self.blocks.finish_prefill(prefill, routes)
        if sequence.routes and self.record_routes:
            # Tokens that it has sampled keep the routes that sampled them, whoever filled the cached blocks.
            known = torch.cat(sequence.routes)[: len(routes)]
            routes = torch.cat([known.to(routes.dtype), routes[len(known) :]])
        sequence.routes = [routes]

    def _read_launches(self, keep: int) -> list[Sequence]:
        finished = []
        while len(self.launches) > keep:
            launch = self.launches.popleft()
            launch.wait()
            count = len(launch.sequences)
            if launch.pieces:
                self._read_pieces(launch.pieces, launch.routes[count:, 0])
            results = (
                launch.tokens[:count].tolist(),
                launch.logprobs[:count].tolist(),
                self._kept(launch.routes[:count]),
            )
            for sequence, tokens, logprobs, routes in zip(launch.sequences, *results, strict=True):
                if sequence.finish_reason is None and self._append(sequence, tokens, logprobs, routes):
                    self._remove(sequence)
                    finished.append(sequence)
        return finished

    def _read_pieces(self, pieces: list[PrefillPiece], routes: Tensor) -> None:
        for piece, computed in zip(pieces, routes.split([piece.num_tokens for piece in pieces]), strict=True):
            sequence = piece.prefill.sequence
            self._piggybacked[sequence].append(computed)
            if piece.is_last:
                self._store_routes(piece.prefill, self._piggybacked.pop(sequence))

    def _append(self, sequence: Sequence, tokens: list[int], logprobs: list[float], routes: Tensor) -> bool:
        """Add one launch's tokens, up to the sequence's end, and return whether the sequence has finished."""
        sequence.num_in_flight -= len(tokens)
        count = sequence.append(tokens, logprobs, self.params)
        sequence.routes.append(routes[:count])
        self.num_generated += count
        return sequence.finish_reason is not None

    def _remove(self, sequence: Sequence) -> None:
        sequence.num_in_flight = 0
        self.scheduler.remove(sequence, may_cache=sequence not in self._piggybacked)
        sequence.routes = [torch.cat(sequence.routes)] if self.record_routes and sequence.routes else []


def _may_piggyback(prefill: Prefill) -> bool:
    """Return whether it goes on from cached tokens, and has no other token whose routes must be forced."""
    num_known = sum(map(len, prefill.sequence.routes))
    return bool(prefill.hits) and num_known <= prefill.num_cached
