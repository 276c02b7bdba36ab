"""Measure the candidates for a model's layers, and keep the winners in the user's tables."""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm.auto import tqdm
from triton.runtime.errors import OutOfResources

from ..backends.device import free_memory
from ..backends.versions import versions
from ..kernels.tables import file_name, read_table, table_entry, write_table
from ..kernels.tiles import Chip, Tile
from ..messages import logger, say_once
from .candidates import RANK, candidates, steps
from .shapes import Layer
from .workbench import Workbench

NOISE = 0.02  # The heuristic's tile is kept unless another is this much faster.
WORKER_BYTES = 3 * 2**30


@dataclass
class Table:
    """One layer's table, with the entries that an earlier run left in it."""

    layer: Layer
    chip: Chip
    path: Path
    entries: dict[str, list[dict[str, Any]]]

    @classmethod
    def open(cls, layer: Layer, chip: Chip, folder: Path) -> "Table":
        table = cls(layer, chip, folder / file_name(layer.shape, chip.name), {})
        if table.path.exists():
            try:
                found = read_table(table.path)
            except ValueError as error:
                kept = table.path.rename(table.path.with_suffix(".json.skipped"))
                logger.warning("%s is moved to %s: %s.", table.path, kept.name, error)
            else:
                table.entries = found["steps"] if found.get("measured_with") == table.conditions else {}
        return table

    @property
    def conditions(self) -> dict[str, Any]:
        software = {name: version for name, version in versions().items() if name in ("triton", "torch")}
        return {
            "device": self.chip.name,
            **software,
            "rank": RANK,
            "hidden": self.layer.hidden,
            "top_k": self.layer.top_k,
        }

    def missing(self) -> Iterator[tuple[str, int, float, list[Tile]]]:
        """Step, tokens, rows per expert and candidates, for each entry still to measure."""
        shape = self.layer.shape
        for step, sizes in steps(shape, self.chip).items():
            done = {entry["rows_per_expert"] for entry in self.entries.get(step, ())}
            for tokens in sizes:
                if (load := tokens * self.layer.top_k / (shape.experts or 1)) not in done:
                    yield (
                        step,
                        tokens,
                        load,
                        candidates(step, load, shape, self.chip, 4 if shape.format == "fp32" else 2),
                    )

    def gain(self) -> float:
        """The geometric mean of the heuristic's time over the table's."""
        ratios = [each["heuristic_us"] / each["us"] for entries in self.entries.values() for each in entries]
        return math.exp(sum(map(math.log, ratios)) / len(ratios))


def tune(tables: list[Table], device: torch.device) -> None:
    """Every entry is written as it is measured, so a run that is interrupted loses one at most."""
    _compile_in_parallel(tables, device)
    for table in tables:
        bench, last = None, None
        for step, tokens, load, tiles in tqdm(list(table.missing()), table.path.stem, unit="entry", leave=False):
            if step != last or bench is None:
                bench = None
                bench, last = Workbench(table.layer, step, table.chip, device), step
            bench.load(tokens)
            times = {tile: _time(bench, tile) for tile in tiles}
            best = min(tiles, key=lambda tile: times[tile] * (1 - NOISE * (tile == tiles[0])))
            if math.isinf(times[tiles[0]]):
                raise RuntimeError(
                    f"The default tile {tiles[0]} fails in step {step} of {table.layer}. Please report it."
                )
            table.entries.setdefault(step, []).append(table_entry(load, best, times[best], times[tiles[0]]))
            write_table(table.path, table.conditions, table.entries)


def _time(bench: Workbench, tile: Tile) -> float:
    try:
        if bench.is_right(tile):
            return bench.microseconds(tile)
        say_once(f"{tile} gives a wrong result on this device, and is left out.")
    except OutOfResources:
        pass
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        say_once(f"Triton cannot compile {tile} for this device, so it is left out: {error}")
    return math.inf


def _compile_in_parallel(tables: list[Table], device: torch.device) -> None:
    """Fill Triton's disk cache from several processes: compiling takes far longer than measuring."""
    jobs: dict[Any, None] = {}
    for table in tables:
        layer, shape = table.layer, table.layer.shape
        # Triton builds one kernel for all sizes that are multiples of 16, so a small stand-in compiles the same one.
        small = replace(
            shape, experts=_stand_in(shape.experts, 16), width=_stand_in(shape.width), depth=_stand_in(shape.depth)
        )
        small_layer = replace(layer, shape=small, hidden=_stand_in(layer.hidden), top_k=1)
        jobs |= {
            (small_layer, step, table.chip, device, tile): None for step, *_, tiles in table.missing() for tile in tiles
        }
    room = min(free_memory(device), psutil.virtual_memory().available) // WORKER_BYTES
    workers = min(len(jobs), room, psutil.cpu_count() or 1, 16)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            for _ in tqdm(pool.map(_compile, jobs), "Compiling", len(jobs), leave=False, unit="kernel"):
                pass


def _stand_in(size: int, period: int = 2048) -> int:
    return size and (size % period or period)


_small_bench = lru_cache(maxsize=1)(Workbench)


def _compile(job: tuple[Layer, str, Chip, torch.device, Tile]) -> None:
    """A failure is met again, and reported, when the tile is measured."""
    with torch.accelerator.device_index(job[3].index), suppress(OutOfResources, RuntimeError):
        bench = _small_bench(*job[:4], 1)
        bench.load(16)
        bench.run(job[4])
