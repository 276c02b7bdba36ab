"""Capture CUDA graphs into one memory pool, with graph breaks wherever the caller wants them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.gc_pause import paused_gc
from ..platforms.memory import graph_pools

Replay = Callable[[], None]


class GraphBreak(Protocol):
    def __call__(self, last: bool = False) -> Replay:
        """End the graph that is being captured, begin another unless it is the `last`, and return its replay."""


class GraphCapturer:
    """All its captures work in the same memory, so one must be replayed to its end before another begins."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reserved_bytes = 0
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        graph_pools.add(self)

    @contextmanager
    def capture(self) -> Iterator[GraphBreak]:
        """Capture the kernels that are launched within, without running them."""
        capturing: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as a data loader's, may call CUDA meanwhile.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            capturing.append(graph)

        def graph_break(last: bool = False) -> Replay:
            graph = capturing.pop()
            with warnings.catch_warnings():
                # Two breaks may have no kernel between them.
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
            if not last:
                begin()
            return graph.replay

        if not self.reserved_bytes:
            torch.cuda.empty_cache()  # During a capture, the allocator cannot give its cache back to make room.
        reserved_before = torch.cuda.memory_reserved(self.device)
        try:
            with paused_gc(), torch.cuda.stream(self.stream):  # Freeing an old graph would invalidate this capture.
                begin()
                try:
                    yield graph_break
                finally:
                    if capturing:
                        graph_break(last=True)
        finally:
            self.reserved_bytes += torch.cuda.memory_reserved(self.device) - reserved_before

    def weak_view(self, tensor: Tensor) -> Tensor:
        """Return a view of an output that does not own its memory, which the next capture can then reuse."""
        last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        num_bytes = (last_offset + 1) * tensor.itemsize
        interface = {"shape": (num_bytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
