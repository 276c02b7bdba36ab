"""One decode step over fixed buffers, run eagerly or replayed from a CUDA graph."""

import warnings
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.pages import BUNDLE, PagedRows, Pool
from ..layers.experts import Recorded, recorded
from ..layers.peers import Peers
from ..layers.routing import Routing, routed, stacked
from ..messages import say_once
from .attention import Layout, forward
from .residual import sums_in_norms
from .sampling import Sampling, sample
from .scheduler import Running

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
MOST_ROWS = BUCKETS[-1]
MOST_UNMASKED = 64  # Rows. Padding rows all choose the same experts, and past this they would add whole tiles.
LEAST_BUNDLED = 64  # Tokens. A shorter prompt is quicker read again than merged in.


def page_table(page_lists: list[list[int]], rows: int, width: int) -> Tensor:
    table = np.zeros((rows, width), np.int32)
    for line, pages in zip(table, page_lists, strict=False):
        line[: len(pages)] = pages
    return torch.from_numpy(table)


def _most_bundles(rows: int) -> int:
    return max(1, rows // 2 if rows <= 16 else rows // 3)


def bundles_of(running: list[Running]) -> list[tuple[int, int]]:
    """First row and count of each run of rows that read the same prompt."""
    found, first = [], 0
    for (_, shared), run in groupby(running, lambda each: (each.prompt.pages[:1], each.prompt.shared)):
        end = first + len(list(run))
        if shared >= LEAST_BUNDLED:
            found += [(row, min(BUNDLE, end - row)) for row in range(first, end - 1, BUNDLE)]
        first = end
    return found


@dataclass(frozen=True)
class Steps:
    """Steps that may still be running."""

    batch: list[Running]
    results: list[Tensor]
    done: torch.cuda.Event | None

    def wait(self) -> list[Tensor]:
        """Tokens, log-probs and routes, as [rows, steps, ...] on the host."""
        if self.done:
            self.done.synchronize()
        return self.results


class Decoder:
    """A step feeds each row its last token and leaves the next one in its place, with no word from the host.

    It holds no reference to the model, which may so be freed together with its engine.
    """

    def __init__(
        self, layout: Layout, pool: Pool, how: Sampling, table_width: int, graphed: bool, peers: Peers
    ) -> None:
        self.layout, self.pool, self.how, self.graphed, self.peers = layout, pool, how, graphed, peers
        zeros = partial(torch.zeros, device=pool.address.device)
        self.tokens, self.keys = zeros(2, MOST_ROWS, dtype=torch.int64)
        self.lengths, self.shared, self.prompt_lengths, self.active, self.bundled = zeros(
            5, MOST_ROWS, dtype=torch.int32
        )
        self.bundles = zeros(_most_bundles(MOST_ROWS), 2, dtype=torch.int32)
        self.table = zeros(MOST_ROWS, table_width, dtype=torch.int32)
        self.starts = torch.arange(MOST_ROWS + 1, dtype=torch.int32, device=pool.address.device)
        self.logprobs = zeros(MOST_ROWS, dtype=torch.float32)
        self.routes = zeros(MOST_ROWS, *(layout.route_shape or (0, 0)), dtype=torch.int16)
        self.seen = zeros(MOST_ROWS, layout.vocabulary, dtype=torch.bool) if how.repetition_penalty != 1 else None
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.batch: list[Running] = []
        self.size = 0

    def load(self, running: list[Running]) -> None:
        """Make these the batch, without waiting for the device. Rows that were in the last one go on from there.

        Rows that pad it to a bucket, or to a peer's size, stay on the first slot of page 0.
        """
        before, most = {each: index for index, each in enumerate(self.batch)}, self.peers.largest(len(running))
        self.batch, self.size = (
            running,
            next(size for size in BUCKETS if size >= most) if self.graphed and most else most,
        )
        if not most:
            return
        states = np.zeros((8, self.size), np.int64)
        states[:] = np.array([-1, 0, 0, 1, 0, 1, 0, 0])[:, None]
        for index, each in enumerate(running):
            row, prompt = each.row, len(each.row.prompt)
            last, length = (row.tokens or row.prompt)[-1], prompt + len(row.tokens) + each.ahead
            states[:7, index] = before.get(each, -1), last, row.key, length, each.prompt.shared, prompt, 1
        bundles = bundles_of(running)[: _most_bundles(self.size)]
        for first, count in bundles:
            states[7, first : first + count] = running[first].prompt.shared
        pages = [each.prompt.pages + each.own_pages for each in running]
        width = max(map(len, pages), default=1)
        sources, tokens, *columns = self._upload(torch.from_numpy(states))
        self.tokens[: self.size] = torch.where(sources < 0, tokens, self.tokens[sources])
        buffers = self.keys, self.lengths, self.shared, self.prompt_lengths, self.active, self.bundled
        for buffer, column in zip(buffers, columns, strict=True):
            buffer[: self.size] = column
        self.bundles.copy_(self._upload(torch.tensor(bundles + [(0, 0)] * (len(self.bundles) - len(bundles)))))
        self.table[: self.size, :width] = self._upload(page_table(pages, self.size, width))
        if self.seen is not None:
            self.seen[: self.size] = self.seen[sources] & (sources >= 0)[:, None]
            for marks, each in zip(self.seen, running, strict=False):
                if each not in before:
                    marks[torch.tensor([*each.row.prompt, *each.row.tokens])] = True

    def _upload(self, tensor: Tensor) -> Tensor:
        return (
            tensor.pin_memory().to(self.tokens.device, non_blocking=True)
            if self.tokens.is_cuda
            else tensor.to(self.tokens.device)
        )

    def launch(self, model: Any, steps: int) -> Steps:
        results = []
        for _ in range(steps):
            if self.size in self.graphs:
                self.graphs[self.size].replay()
            elif self.graphed:
                self._step_and_capture(model)
            else:
                self._step(model)
            results.append([buffer[: len(self.batch)].clone() for buffer in (self.tokens, self.logprobs, self.routes)])
        for each in self.batch:
            each.ahead += steps
        done = torch.cuda.Event() if self.tokens.is_cuda else None
        found = [torch.stack(parts, 1).to("cpu", non_blocking=bool(done)) for parts in zip(*results, strict=True)]
        if done:
            done.record()
        return Steps(self.batch, found, done)

    def _step(self, model: Any) -> None:
        live = slice(self.size)
        tokens, lengths, shared = self.tokens[live], self.lengths[live], self.shared[live]
        runs = self.bundles[: _most_bundles(self.size)], self.bundled[live]
        rows = PagedRows(self.table[live], shared, lengths, self.starts[: self.size + 1], 1, *runs)
        positions = lengths - 1
        masked = self.graphed and self.size > MOST_UNMASKED and self.peers.size == 1
        skipped = Recorded(self.active[live, None] == 0) if masked else None
        with routed(Routing()) as routing, self.peers.equal_rows(), recorded(skipped), sums_in_norms(model):
            logits = forward(model, tokens, positions.long(), partial(self.layout.attend, self.pool, rows))
        seen = None if self.seen is None else self.seen[live]
        written = lengths - self.prompt_lengths[live]
        chosen, self.logprobs[live] = sample(logits.float(), self.how, self.keys[live], written, seen)
        if seen is not None:
            seen.scatter_(1, chosen[:, None], True)
        if self.layout.route_shape:
            self.routes[live] = stacked(routing.chosen)
        tokens.copy_(chosen * self.active[live])
        lengths += self.active[live]

    def _step_and_capture(self, model: Any) -> None:
        """The eager step compiles the kernels, and shows whether the model ever waits for the device."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(model)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        if waits := [w for w in caught if "called a synchronizing" in str(w.message)]:
            place = f"{waits[0].filename}:{waits[0].lineno}"
            say_once(f"Decoding without CUDA graphs, which is slower: the model waits for the GPU at {place}.")
            self.graphed = False
            return
        graph, memory = torch.cuda.CUDAGraph(), next((other.pool() for other in self.graphs.values()), None)
        # Other threads, such as a data loader's, may call CUDA meanwhile.
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            self._step(model)
        self.graphs[self.size] = graph
