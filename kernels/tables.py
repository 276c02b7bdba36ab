"""Measured tile tables on disk: their names, their format, and the one lookup."""

import json
import logging
import math
import os
import re
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from .tiles import Chip, Shape, Tile, Tiles

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "trainer-ext-tiles", 1
SHIPPED = Path(__file__).absolute().parent.parent / "moe_configs"
H100, H200 = "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"
SUFFIXES = {
    "bf16": "",
    "fp32": ",dtype=float32",
    "fp8": ",dtype=fp8_w8a8,block_shape=[128,128]",
    "nvfp4": ",dtype=nvfp4",
    "mxfp4": ",dtype=mxfp4",
}
NAME = re.compile(r"(?:E=([1-9]\d*),N=([1-9]\d*)|N=([1-9]\d*),K=([1-9]\d*)),device_name=([^,]+)(.*)\.json")

Measured = dict[str, dict[float, Tile]]


@dataclass(frozen=True)
class Match:
    """`kind` is exact, family, nearest or heuristic, and the last has no path."""

    kind: str
    path: Path | None
    measured: Measured


def device_key(name: str) -> str:
    return re.sub(r"[\s/,]+", "_", name.strip())


def family(name: str) -> str:
    """The device whose tables suit this chip. Only whole words count: H20 and GB200 are not H200s."""
    key = device_key(name)
    words = set(re.split(r"[_-]", key.upper()))
    if "H200" in words or ("GH200" in words and words & {"144G", "144GB", "HBM3E"}):
        return H200
    return H100 if words & {"H100", "H800", "GH200"} else key


def file_name(shape: Shape, device_name: str) -> str:
    sizes = f"E={shape.experts},N={shape.width}" if shape.experts else f"N={shape.width},K={shape.depth}"
    return f"{sizes},device_name={device_key(device_name)}{SUFFIXES[shape.format]}.json"


def find_table(shape: Shape, device_name: str, user_folder: Path) -> Match:
    """The exact device, then its family, then the nearest shape on that chip. The user's folder wins ties."""
    ranked = []
    for source, folder in enumerate((user_folder, SHIPPED)):
        for path in folder.glob("*.json"):
            if not (parts := NAME.fullmatch(path.name)):
                _say_skipped(path, "its name is not that of a tile table")
                continue
            experts, width, dense_width, depth, device, suffix = parts.groups()
            same_kind = bool(experts) == bool(shape.experts) and suffix == SUFFIXES[shape.format]
            if same_kind and family(device) == family(device_name):
                theirs = (experts, width) if experts else (dense_width, depth)
                ours = (shape.experts, shape.width) if experts else (shape.width, shape.depth)
                distance = sum(abs(math.log(int(a) / b)) for a, b in zip(theirs, ours, strict=True))
                ranked.append((distance, device != device_key(device_name), source, path))
    for distance, borrowed, _, path in sorted(ranked):
        try:
            measured = measured_tiles(read_table(path))
        except (OSError, ValueError) as error:
            _say_skipped(path, str(error))
        else:
            return Match("nearest" if distance else "family" if borrowed else "exact", path, measured)
    return Match("heuristic", None, {})


@cache
def _say_skipped(path: Path, reason: str) -> None:
    logger.warning("Skipping the tile table %s: %s.", path, reason)


@cache
def load_tiles(shape: Shape, chip: Chip, itemsize: int, user_folder: Path) -> Tiles:
    if itemsize == 4 and shape.format != "fp32":
        return Tiles(shape, chip, itemsize, {})  # A quantised format's tables hold tiles for the tensor cores.
    match = find_table(shape, chip.name, user_folder)
    name = file_name(shape, chip.name).removesuffix(".json")
    source = "the heuristic" if match.path is None else f"{match.path} ({match.kind} match)"
    level = logging.INFO if match.kind == "exact" or not shape.experts else logging.WARNING
    line = "Tiles for %s: %s. `trainer-ext tune --model NAME` measures them on this device."
    return Tiles(shape, chip, itemsize, match.measured, partial(logger.log, level, line, name, source))


def read_table(path: Path) -> dict[str, Any]:
    """A table's content. Raises ValueError, with the reason, for anything but a whole table of ours."""
    try:
        table = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError("it was not written by trainer-ext (vLLM's tables have the same names, but other kernels)")
    if table.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"its format version is {table.get('format_version')}, and this release reads {FORMAT_VERSION}"
        )
    measured_tiles(table)
    return table


def measured_tiles(table: dict[str, Any]) -> Measured:
    try:
        measured = {
            step: {float(entry["rows_per_expert"]): Tile(**entry["tile"]) for entry in entries}
            for step, entries in table["steps"].items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"an entry is malformed ({error!r})") from error
    if not any(measured.values()):
        raise ValueError("it has no entries")
    for entries in measured.values():
        for load, tile in entries.items():
            if not (0 < load < math.inf and _runnable(tile)):
                raise ValueError(f"the kernel cannot run {tile} at {load} rows per expert")
    return measured


def _runnable(tile: Tile) -> bool:
    sides = (32, 64, 128, 256)
    allowed = {"m": (16, *sides), "n": sides, "k": (*sides, 512), "warps": (1, 2, 4, 8, 16), "stages": range(1, 9)}
    return (
        tile.kernel == "tiled"
        and isinstance(tile.swap, bool)
        and all(type(getattr(tile, name)) is int and getattr(tile, name) in values for name, values in allowed.items())
    )


def table_entry(rows_per_expert: float, tile: Tile, us: float, heuristic_us: float) -> dict[str, Any]:
    sides = {name: value for name, value in asdict(tile).items() if name != "kernel"}
    times = {"us": round(us, 1), "heuristic_us": round(heuristic_us, 1)}
    return {"rows_per_expert": rows_per_expert, "tile": sides, **times}


def write_table(path: Path, measured_with: dict[str, Any], steps: dict[str, list[dict[str, Any]]]) -> None:
    """Replace `path` in one step, so that a reader finds the old table or the new one."""
    head = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, "measured_with": measured_with})
    body = ",\n".join(
        f"{json.dumps(step)}: [\n " + ",\n ".join(map(json.dumps, entries)) + "]" for step, entries in steps.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(f'{head[:-1]},\n"steps": {{\n{body}}}}}\n')
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
