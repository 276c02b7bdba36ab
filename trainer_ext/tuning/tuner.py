"""Measure the candidate configs for a model's layers, and keep the winners in the user's tile tables."""

import math
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from tqdm.auto import tqdm
from triton.runtime.errors import OutOfResources

from ..kernels.gemm.config import GemmConfig, GemmRole
from ..kernels.gemm.tables import TableEntry, file_name, read_table, table_entry, write_table
from ..kernels.operands import DeviceInfo
from ..log import log_once, logger
from ..platforms.memory import free_memory
from ..platforms.versions import versions
from .benchmark import GemmBenchmark
from .candidates import LORA_RANK, candidate_configs, roles_to_tune
from .shapes import Layer

# The heuristic's config is kept unless another is this much faster. Less is noise.
MIN_GAIN = 0.02
# What a compiling process is allowed of the host's memory, and of the GPU's.
WORKER_BYTES = 3 * 2**30
MAX_WORKERS = 16


class Measurement(NamedTuple):
    """One entry of a table that is still to be measured. The first candidate is the heuristic's."""

    role: GemmRole
    num_tokens: int
    rows_per_expert: float
    candidates: list[GemmConfig]


@dataclass
class Table:
    """One layer's tile table while it is tuned, with the entries that an earlier run left in it."""

    layer: Layer
    device_info: DeviceInfo
    path: Path
    entries: dict[str, list[TableEntry]]

    @classmethod
    def open(cls, layer: Layer, device_info: DeviceInfo, folder: Path) -> "Table":
        """Resume the layer's table if it was measured under the same conditions. Move an unreadable one aside."""
        table = cls(layer, device_info, folder / file_name(layer.shape, device_info.name), {})
        if table.path.exists():
            try:
                stored = read_table(table.path)
            except ValueError as error:
                moved = table.path.rename(table.path.with_suffix(".json.skipped"))
                logger.warning("%s is moved to %s: %s.", table.path, moved.name, error)
            else:
                if stored.get("measured_with") == table.conditions:
                    table.entries = stored["steps"]
        return table

    @property
    def conditions(self) -> dict[str, str | int | None]:
        """What the times depend on, besides the shape."""
        software = {name: version for name, version in versions().items() if name in ("triton", "torch")}
        return {
            "device": self.device_info.name,
            **software,
            "rank": LORA_RANK,
            "hidden": self.layer.hidden,
            "top_k": self.layer.top_k,
        }

    def missing(self) -> Iterator[Measurement]:
        """Yield the entries still to measure, role by role."""
        shape = self.layer.shape
        itemsize = 4 if shape.format == "fp32" else 2
        for role, token_counts in roles_to_tune(shape, self.device_info).items():
            done = {entry["rows_per_expert"] for entry in self.entries.get(role.name, ())}
            for num_tokens in token_counts:
                rows_per_expert = num_tokens * self.layer.top_k / (shape.num_experts or 1)
                if rows_per_expert not in done:
                    candidates = candidate_configs(role, rows_per_expert, shape, self.device_info, itemsize)
                    yield Measurement(role, num_tokens, rows_per_expert, candidates)

    def gain(self) -> float:
        """Return the geometric mean of the heuristic's time over the table's."""
        ratios = [entry["heuristic_us"] / entry["us"] for entries in self.entries.values() for entry in entries]
        return statistics.geometric_mean(ratios)


def tune(tables: list[Table], device: torch.device) -> None:
    """Measure the tables' missing entries. Each is written at once, so an interrupted run loses one at most."""
    _compile_in_parallel(tables, device)
    for table in tables:
        progress = tqdm(list(table.missing()), table.path.stem, unit="entry", leave=False)
        for role, measurements in groupby(progress, key=lambda measurement: measurement.role):
            benchmark = GemmBenchmark(table.layer, role, table.device_info, device)
            for measurement in measurements:
                entry = _measure(benchmark, measurement)
                table.entries.setdefault(role.name, []).append(entry)
                write_table(table.path, table.conditions, table.entries)
            del benchmark  # Free these weights before the next are made.


def _measure(benchmark: GemmBenchmark, measurement: Measurement) -> TableEntry:
    """Time each candidate, and return the entry of the best."""
    benchmark.make_inputs(measurement.num_tokens)
    times = {config: _time_us(benchmark, config) for config in measurement.candidates}
    heuristic = measurement.candidates[0]
    if math.isinf(times[heuristic]):
        raise RuntimeError(
            f"The default config {heuristic} fails in the GEMM {measurement.role.name} of {benchmark.layer}."
            " Please report it."
        )
    best = min(times, key=times.__getitem__)
    if times[best] >= times[heuristic] * (1 - MIN_GAIN):
        best = heuristic
    return table_entry(measurement.rows_per_expert, best, times[best], times[heuristic])


def _time_us(benchmark: GemmBenchmark, config: GemmConfig) -> float:
    """Return a config's time, or infinity if it does not compile, fit or give the right result."""
    try:
        if benchmark.is_correct(config):
            return benchmark.time_us(config)
        log_once(f"{config} gives a wrong result on this device, and is left out.")
    except OutOfResources:
        pass
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        log_once(f"Triton cannot compile {config} for this device, so it is left out: {error}")
    return math.inf


class _CompileJob(NamedTuple):
    layer: Layer
    role: GemmRole
    device_info: DeviceInfo
    device: torch.device
    config: GemmConfig


def _compile_in_parallel(tables: list[Table], device: torch.device) -> None:
    """Fill Triton's disk cache from several processes, because compiling takes far longer than measuring."""
    jobs = dict.fromkeys(
        _CompileJob(_small_equivalent(table.layer), measurement.role, table.device_info, device, config)
        for table in tables
        for measurement in table.missing()
        for config in measurement.candidates
    )
    workers_that_fit = min(free_memory(device), psutil.virtual_memory().available) // WORKER_BYTES
    workers = min(len(jobs), workers_that_fit, psutil.cpu_count() or 1, MAX_WORKERS)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            for _ in tqdm(pool.map(_compile, jobs), "Compiling", len(jobs), leave=False, unit="kernel"):
                pass


def _small_equivalent(layer: Layer) -> Layer:
    """Return a small layer that compiles the same kernels. Triton builds one for all sizes that are multiples of 16."""

    def reduced(size: int, period: int = 2048) -> int:
        return (size % period or period) if size else 0

    shape = layer.shape
    shape = replace(shape, num_experts=reduced(shape.num_experts, 16), n=reduced(shape.n), k=reduced(shape.k))
    return replace(layer, shape=shape, hidden=reduced(layer.hidden), top_k=1)


_cached_benchmark = lru_cache(maxsize=1)(GemmBenchmark)


def _compile(job: _CompileJob) -> None:
    """Run one config once, in a worker. A failure is met again, and reported, when the config is measured."""
    with torch.accelerator.device_index(job.device.index), suppress(OutOfResources, RuntimeError):
        benchmark = _cached_benchmark(job.layer, job.role, job.device_info, job.device, copies=1)
        benchmark.make_inputs(num_tokens=16)
        benchmark.run(job.config)
