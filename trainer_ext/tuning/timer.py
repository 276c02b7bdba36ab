"""Time several ways of doing the same work against each other, on a GPU."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ..platforms.capabilities import capability
from ..platforms.device import detect

Key = TypeVar("Key")

# Reading this much evicts everything else from the L2 cache.
FLUSH_BYTES = 2**28
ROUNDS = 4
# After each round, whatever takes this many times as long as the best is dropped.
MAX_SLOWDOWN = 1.15
# A graph's first replay also uploads it, which may take this long.
UPLOAD_US = 200.0


class Timer:
    """Replays each function from a CUDA graph where there are graphs, as a decode kernel is shorter than its launch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._flush = torch.empty(FLUSH_BYTES // 4, device=device)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def times_us(self, functions: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
        """Return each function's least time over a few rounds, with a cold L2 cache.

        The functions take turns, so that a change in the GPU's clock favors none. Each must have run before.
        """
        running = self._captured(functions) if capability(detect(self.device)).graphs else dict(functions)
        times = dict.fromkeys(functions, math.inf)
        for round in range(ROUNDS):
            for key, time in self._run_once(running).items():
                times[key] = min(times[key], time)
            limit = MAX_SLOWDOWN * min(times.values()) + (0 if round else UPLOAD_US)
            running = {key: function for key, function in running.items() if times[key] <= limit}
        return times

    def _captured(self, functions: Mapping[Key, Callable[[], object]]) -> dict[Key, Callable[[], object]]:
        """Capture without `torch.cuda.graph`, which empties the allocator's cache every time.

        All graphs share one pool. Those of the last call keep it alive.
        """
        pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
        if not self._graphs:
            self._stream = torch.cuda.Stream(self.device)
        graphs = {key: torch.cuda.CUDAGraph() for key in functions}
        with torch.cuda.stream(self._stream):
            for key, graph in graphs.items():
                # Relaxed, because Triton may load a kernel meanwhile.
                graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    functions[key]()
                finally:
                    graph.capture_end()
        self._graphs = list(graphs.values())
        return {key: graph.replay for key, graph in graphs.items()}

    def _run_once(self, functions: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
        event = torch.get_device_module(self.device).Event
        events = {key: (event(enable_timing=True), event(enable_timing=True)) for key in functions}
        for key, (start, end) in events.items():
            self._flush.sum()  # The host also gets ahead meanwhile, so that its own time is not counted.
            start.record()
            functions[key]()
            end.record()
        end.synchronize()
        return {key: 1e3 * start.elapsed_time(end) for key, (start, end) in events.items()}
