"""CUDA graphs that can be cut anywhere, and the memory that they keep from everything else."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakSet

import torch
from torch import Tensor

_recorders: WeakSet["Recorder"] = WeakSet()


def held_by_graphs(device: torch.device) -> int:
    """Bytes that torch counts as reserved but not as allocated, though no tensor can have them."""
    return sum(each.held for each in _recorders if device.index in (None, each.device.index))


class Recorder:
    """All its recordings work in the same memory, so one must be played to its end before the next begins."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.held = device, 0
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        _recorders.add(self)

    @contextmanager
    def recording(self) -> Iterator[Callable[..., Callable[[], None]]]:
        """Nothing within runs. It gives a function that ends a piece, and returns what plays that piece."""
        graphs: list[torch.cuda.CUDAGraph] = []
        ended = 0

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # Other threads, such as a data loader's, may call CUDA meanwhile.
            graphs[-1].capture_begin(self.pool, capture_error_mode="thread_local")

        def cut(last: bool = False) -> Callable[[], None]:
            nonlocal ended
            ended += 1
            (graph := graphs[-1]).capture_end()
            if not last:
                begin()
            return graph.replay

        if not self.held:
            torch.cuda.empty_cache()  # While it records, the allocator cannot give its cache back to make room.
        before, collecting = torch.cuda.memory_reserved(self.device), gc.isenabled()
        gc.disable()  # Freeing an old graph would spoil this one.
        try:
            with torch.cuda.stream(self.stream):
                begin()
                try:
                    yield cut
                finally:
                    if ended < len(graphs):
                        cut(True)
        finally:
            if collecting:
                gc.enable()
            self.held += torch.cuda.memory_reserved(self.device) - before

    def window(self, tensor: Tensor) -> Tensor:
        """A contiguous result's place. It does not own the memory, which the next recording so uses again."""
        place = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=place), device=self.device)
        return raw.view(tensor.dtype).view(tensor.shape)
