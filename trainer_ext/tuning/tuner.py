"""Measure the candidate configs for a model's layers, and keep the winners in the user's tile tables."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm
from triton.runtime.errors import OutOfResources

from ..kernels.gemm.config import GemmConfig, GemmProblem, GemmRole, Kernel, LayerShape
from ..kernels.gemm.heuristic import heuristic_kernel, supported_kernels
from ..kernels.gemm.selector import GemmSelector, has_tables
from ..kernels.gemm.tables import TableEntry, file_name, read_table, table_entry, write_table
from ..kernels.operands import DeviceInfo
from ..log import log_once, logger
from ..platforms.memory import release_cached_memory
from ..platforms.versions import versions
from .benchmark import GemmBenchmark
from .candidates import LORA_RANK, candidate_configs, roles_to_tune
from .layer import Layer
from .precompile import CompileJob, compiled_in_order
from .timer import Timer

# The heuristic's kernel, and each kernel's default tile, are kept unless another is this much faster. Less is noise.
MIN_GAIN = 0.02


class Measurement(NamedTuple):
    """One size of one GEMM that is still to be measured. Each kernel's first candidate is the heuristic's."""

    num_tokens: int
    problem: GemmProblem
    candidates: list[GemmConfig]


@dataclass
class Table:
    """One layer's tile table while it is tuned, with the entries that an earlier run left in it."""

    layer: Layer
    device_info: DeviceInfo
    path: Path
    entries: dict[str, list[TableEntry]]
    selector: GemmSelector  # What ran before.

    @classmethod
    def open(cls, layer: Layer, device_info: DeviceInfo, folder: Path) -> "Table":
        """Resume the layer's table if it was measured under the same conditions. Move an unreadable one aside."""
        if not has_tables(layer.shape, layer.dtype.itemsize):
            layer = replace(layer, dtype=torch.bfloat16)
        selector = GemmSelector.load(layer.shape, device_info, layer.dtype.itemsize, folder)
        table = cls(layer, device_info, folder / file_name(layer.shape, device_info.name), {}, selector)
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

    def missing(self, quick: bool = False) -> dict[GemmRole, list[Measurement]]:
        """Return what to measure for each GEMM that lacks a size, or a kernel that supports it."""
        missing = {}
        for role, token_counts in roles_to_tune(self.layer.shape, self.device_info).items():
            problems = {tokens: self.layer.problem(role, tokens, LORA_RANK) for tokens in token_counts}
            if not all(map(self._is_measured, problems.values())):
                missing[role] = [
                    Measurement(tokens, problem, candidate_configs(problem, self.selector, quick))
                    for tokens, problem in problems.items()
                ]
        return missing

    def _is_measured(self, problem: GemmProblem) -> bool:
        return self._entries_at(problem).keys() >= set(supported_kernels(problem, self.device_info))

    def _entries_at(self, problem: GemmProblem) -> dict[Kernel, TableEntry]:
        return {
            entry["tile"]["kernel"]: entry
            for entry in self.entries.get(problem.role.name, ())
            if "reduction_order" not in entry and entry["rows_per_expert"] == _rows_per_expert(problem)
        }

    def save(self, role: GemmRole, entries: list[TableEntry]) -> None:
        """Replace a GEMM's entries, but for those of a fixed reduction order, and write the file."""
        kept = [entry for entry in self.entries.get(role.name, ()) if "reduction_order" in entry]
        self.entries[role.name] = entries + kept
        write_table(self.path, self.conditions, self.entries)

    def gain(self) -> float:
        """Return the geometric mean, over GEMMs and sizes, of the heuristic's time over the finished table's."""
        ratios = []
        for role, token_counts in roles_to_tune(self.layer.shape, self.device_info).items():
            for num_tokens in token_counts:
                problem = self.layer.problem(role, num_tokens, LORA_RANK)
                entries = self._entries_at(problem)
                kernels = supported_kernels(problem, self.device_info)
                best = next(entry for kernel, entry in entries.items() if kernel in kernels)
                ratios.append(entries[heuristic_kernel(problem, self.device_info)]["heuristic_us"] / best["us"])
        return statistics.geometric_mean(ratios)


def open_tables(layers: Iterable[Layer], device_info: DeviceInfo, folder: Path) -> list[Table]:
    """Open a table for each shape. Of layers that share one, measure one without a bias, which more kernels run."""
    by_shape: dict[LayerShape, Layer] = {}
    for layer in layers:
        if layer.shape not in by_shape or by_shape[layer.shape].bias:
            by_shape[layer.shape] = layer
    return [Table.open(layer, device_info, folder) for layer in by_shape.values()]


def tune(tables: list[Table], device: torch.device, quick: bool = False) -> None:
    """Measure what the tables lack. With `quick`, the grouped kernel has fewer candidates.

    A GEMM is saved once all its sizes are measured. Saved sooner, a small batch's tile would be taken for large ones.
    """
    work = [(table, role, sizes) for table in tables for role, sizes in table.missing(quick).items()]
    with compiled_in_order([_compile_jobs(*gemm) for gemm in work], device) as compiled:
        timer = Timer(device)
        for index in tqdm(compiled, "Tuning", len(work), leave=False, unit="GEMM"):
            table, role, measurements = work[index]
            table.save(role, _measure_gemm(table, role, measurements, timer))
            release_cached_memory(device)  # A graph's capture cannot take memory back from the cache.


def _compile_jobs(table: Table, role: GemmRole, measurements: list[Measurement]) -> list[CompileJob]:
    token_counts: dict[GemmConfig, list[int]] = {}
    for measurement in measurements:
        for config in measurement.candidates:
            token_counts.setdefault(config, []).append(measurement.num_tokens)
    return [
        CompileJob(table.layer, role, table.device_info, config, tuple(counts))
        for config, counts in token_counts.items()
    ]


def _measure_gemm(table: Table, role: GemmRole, measurements: list[Measurement], timer: Timer) -> list[TableEntry]:
    benchmark = GemmBenchmark(table.layer, role, table.device_info, timer.device)
    launches = cache(partial(_launches, benchmark))
    return [entry for measurement in measurements for entry in _measure(benchmark, measurement, launches, timer)]


def _rows_per_expert(problem: GemmProblem) -> float:
    return problem.m / problem.weight_shape[0]


def _measure(
    benchmark: GemmBenchmark, measurement: Measurement, launches: Callable[[GemmConfig], bool], timer: Timer
) -> list[TableEntry]:
    """Time the candidates, and return an entry for each kernel's fastest correct one, best first."""
    problem = measurement.problem
    benchmark.make_inputs(measurement.num_tokens)
    default_kernel = heuristic_kernel(problem, benchmark.device_info)
    defaults: dict[Kernel, GemmConfig] = {}
    for kernel, default in {config.kernel: config for config in reversed(measurement.candidates)}.items():
        # A kernel that fails on this problem is not trusted with another tile.
        if launches(default) and _is_correct(benchmark, default):
            defaults[kernel] = default
        elif kernel == default_kernel:
            raise RuntimeError(
                f"The default config {default} fails in the GEMM {problem.role.name} of {benchmark.layer}."
                " Please report it."
            )
    configs = [config for config in measurement.candidates if config.kernel in defaults and launches(config)]
    times = benchmark.times_us(configs, timer)

    def handicapped(config: GemmConfig, is_default: bool) -> float:
        return times[config] * (1 - MIN_GAIN if is_default else 1)

    best: dict[Kernel, GemmConfig] = {}
    for config in sorted(configs, key=lambda config: handicapped(config, config in defaults.values())):
        if config.kernel not in best and (config in defaults.values() or _is_correct(benchmark, config)):
            best[config.kernel] = config
    winners = sorted(best.values(), key=lambda config: handicapped(config, config.kernel == default_kernel))
    rows_per_expert = _rows_per_expert(problem)
    return [table_entry(rows_per_expert, config, times[config], times[defaults[config.kernel]]) for config in winners]


def _is_correct(benchmark: GemmBenchmark, config: GemmConfig) -> bool:
    correct = benchmark.is_correct(config)
    if not correct:
        log_once(f"{config} gives a wrong result on this device, and is left out.")
    return correct


def _launches(benchmark: GemmBenchmark, config: GemmConfig) -> bool:
    """Run a config once, and return whether it compiles and fits."""
    try:
        benchmark.run(config).fill_(torch.nan)  # A later check may get this memory.
        return True
    except OutOfResources:
        pass
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        log_once(f"Triton cannot compile {config} for this device, so it is left out: {error}")
    return False
