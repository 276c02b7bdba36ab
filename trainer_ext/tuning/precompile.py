"""Fill Triton's disk cache from several processes, because compiling takes far longer than measuring.

The processes work on meta tensors and launch nothing, so the GPU can time one GEMM while the next are compiled.
"""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
import triton

from ..kernels.gemm.config import GemmConfig, GemmRole
from ..kernels.launch import compile_only
from ..kernels.operands import DeviceInfo
from ..platforms.memory import free_memory
from .benchmark import GemmBenchmark
from .layer import Layer

# What a process is allowed of the host's memory, and of the GPU's, where it has only a context.
WORKER_HOST_BYTES = 2 * 2**30
WORKER_GPU_BYTES = 2**29
# The processes leave this share of the GPU's free memory for the operands.
OPERAND_SHARE = 0.75
MAX_WORKERS = 16


class CompileJob(NamedTuple):
    """One config of one GEMM. The token counts decide which kernels run beside it."""

    layer: Layer
    role: GemmRole
    device_info: DeviceInfo
    config: GemmConfig
    token_counts: tuple[int, ...]


@contextmanager
def compiled_in_order(batches: Sequence[Sequence[CompileJob]], device: torch.device) -> Iterator[Iterator[int]]:
    """Start on all the batches. The iterator gives each one's index once it is compiled."""
    workers = min(sum(map(len, batches)), _max_workers(device))
    if workers < 1:
        yield iter(range(len(batches)))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (device.index,))
    try:
        futures = [[pool.submit(compile_job, job) for job in batch] for batch in batches]

        def finished() -> Iterator[int]:
            for index, batch in enumerate(futures):
                for future in batch:
                    future.result()
                yield index

        yield finished()
    finally:
        pool.shutdown(cancel_futures=True)


def _max_workers(device: torch.device) -> int:
    """Return as many as fit in memory, and leave a core to the process that measures."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    on_host = psutil.virtual_memory().available // WORKER_HOST_BYTES
    on_gpu = int((1 - OPERAND_SHARE) * free_memory(device)) // WORKER_GPU_BYTES
    return min(cores - 1, on_host, on_gpu, MAX_WORKERS)


def _start_worker(device_index: int | None) -> None:
    if device_index is not None:
        torch.accelerator.set_device_index(device_index)
    compile_only.set(True)
    triton.knobs.compilation.listener = _build_launcher


def _build_launcher(*, src: Any, metadata: dict[str, Any], **_: object) -> None:
    """Some versions of Triton also compile a C module for each signature, which would wait for the first launch."""
    triton.runtime.driver.active.launcher_cls(src, SimpleNamespace(**metadata))


_cached_benchmark = lru_cache(maxsize=1)(GemmBenchmark)


def compile_job(job: CompileJob) -> None:
    """Compile one config, in a worker. A failure is met again, and reported, when the config is measured."""
    benchmark = _cached_benchmark(job.layer, job.role, job.device_info, torch.device("meta"))
    for num_tokens in job.token_counts:
        with suppress(triton.TritonError, RuntimeError):
            benchmark.make_inputs(num_tokens, max_calls=1)
            benchmark.run(job.config)
