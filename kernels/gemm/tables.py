"""Tile tables: measured GEMM configs, as JSON files. Find, read and write them.

For each role and number of rows per expert, a table has the best config of each kernel that was measured, best first.
An entry with a `reduction_order` was measured under that constraint. It is kept, and is no candidate for a GEMM that
may sum in any order.
"""

import json
import logging
import math
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from .config import SPLIT_ALIGNMENT, GemmConfig, Kernel, LayerShape
from .hopper import support as hopper

logger = logging.getLogger(__name__)

FORMAT = "trainer-ext-tiles"
FORMAT_VERSION = 2
SHIPPED = Path(__file__).absolute().parents[2] / "moe_configs"
H100 = "NVIDIA_H100_80GB_HBM3"
H200 = "NVIDIA_H200"
# File names follow vLLM's.
FORMAT_SUFFIXES = {
    "bf16": "",
    "fp32": ",dtype=float32",
    "fp8": ",dtype=fp8_w8a8,block_shape=[128,128]",
    "nvfp4": ",dtype=nvfp4",
    "mxfp4": ",dtype=mxfp4",
}
FILE_NAME = re.compile(
    r"(?:E=(?P<num_experts>[1-9]\d*),N=(?P<expert_n>[1-9]\d*)|N=(?P<n>[1-9]\d*),K=(?P<k>[1-9]\d*))"
    r",device_name=(?P<device>[^,]+)(?P<suffix>.*)\.json"
)
# The keys of an entry's "tile", and the fields of GemmConfig that they hold.
TILE_KEYS = {
    "kernel": "kernel",
    "m": "block_m",
    "n": "block_n",
    "k": "block_k",
    "warps": "num_warps",
    "stages": "num_stages",
    "swap": "swap_ab",
}
_GROUPED_SIZES = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128, 256, 512),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5, 6, 7, 8),
}
# What each kernel can be compiled with.
VALID_SIZES = {
    "grouped": _GROUPED_SIZES,
    "split_k": _GROUPED_SIZES | {"block_k": (32, 64, 128, SPLIT_ALIGNMENT)},
    "hopper": {
        "block_m": (16, 32, 64, 128),
        "block_n": (128, 256),
        "block_k": (64, 128, 256),
        "num_warps": (hopper.NUM_WARPS,),
        "num_stages": (2, 3, 4, 5, 6, 7, 8),
    },
}

# By role name, then by mean rows per expert, and then by kernel, best first.
MeasuredConfigs = dict[str, dict[float, dict[Kernel, GemmConfig]]]


class TableEntry(TypedDict):
    """One measurement in a file. Times are in microseconds."""

    rows_per_expert: float
    tile: dict[str, Any]
    us: float
    heuristic_us: float  # Of the heuristic's config for the same kernel.
    reduction_order: NotRequired[str]


@dataclass(frozen=True)
class TableMatch:
    """The result of a search for a table. The heuristic has no path."""

    kind: Literal["exact", "family", "nearest", "heuristic"]
    path: Path | None
    measured: MeasuredConfigs


NO_TABLE = TableMatch("heuristic", None, {})


def device_key(name: str) -> str:
    """Return a device's name as file names spell it."""
    return re.sub(r"[\s/,]+", "_", name.strip())


def device_family(name: str) -> str:
    """Return the device whose tables suit this one. Only whole words count: H20 and GB200 are not H200s."""
    key = device_key(name)
    words = set(re.split(r"[_-]", key.upper()))
    if "H200" in words or ("GH200" in words and words & {"144G", "144GB", "HBM3E"}):
        return H200
    return H100 if words & {"H100", "H800", "GH200"} else key


def file_name(shape: LayerShape, device_name: str) -> str:
    """Return the name of the table for exactly this shape and device."""
    sizes = f"E={shape.num_experts},N={shape.n}" if shape.num_experts else f"N={shape.n},K={shape.k}"
    return f"{sizes},device_name={device_key(device_name)}{FORMAT_SUFFIXES[shape.format]}.json"


def find_table(shape: LayerShape, device_name: str, user_folder: Path) -> TableMatch:
    """Find the best table: for the exact device, then its family, then the nearest shape. The user's own wins ties."""
    candidates = []
    for folder_priority, folder in enumerate((user_folder, SHIPPED)):
        for path in folder.glob("*.json"):
            name = FILE_NAME.fullmatch(path.name)
            if not name:
                _warn_skipped(path, "its name is not that of a tile table")
                continue
            distance = _shape_distance(name, shape)
            if distance is not None and device_family(name["device"]) == device_family(device_name):
                other_device = name["device"] != device_key(device_name)
                candidates.append((distance, other_device, folder_priority, path))
    for distance, other_device, _, path in sorted(candidates):
        try:
            measured = measured_configs(read_table(path))
        except (OSError, ValueError) as error:
            _warn_skipped(path, str(error))
            continue
        if distance:
            return TableMatch("nearest", path, measured)
        return TableMatch("family" if other_device else "exact", path, measured)
    return NO_TABLE


def _shape_distance(name: re.Match[str], shape: LayerShape) -> float | None:
    """Return how far a file's sizes are from `shape` on a log scale, or None for another kind of layer or format."""
    if bool(name["num_experts"]) != bool(shape.num_experts) or name["suffix"] != FORMAT_SUFFIXES[shape.format]:
        return None
    if shape.num_experts:
        ratios = int(name["num_experts"]) / shape.num_experts, int(name["expert_n"]) / shape.n
    else:
        ratios = int(name["n"]) / shape.n, int(name["k"]) / shape.k
    return sum(abs(math.log(ratio)) for ratio in ratios)


@cache
def _warn_skipped(path: Path, reason: str) -> None:
    logger.warning("Skipping the tile table %s: %s.", path, reason)


def read_table(path: Path) -> dict[str, Any]:
    """Return a table's JSON in the current format. Raise ValueError, with the reason, unless it is ours and whole."""
    try:
        table = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError("it was not written by trainer-ext (vLLM's tables have the same names, but other kernels)")
    version = table.get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"its format version is {version}, and this release reads up to {FORMAT_VERSION}")
    try:
        if version == 1:
            _migrate_version_1(table)
        measured_configs(table)
    except (AttributeError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"an entry is malformed ({error!r})") from error
    return table


def _migrate_version_1(table: dict[str, Any]) -> None:
    """Name each entry's kernel. Version 1 measured only the grouped one, which it left unnamed or called "tiled"."""
    for entries in table["steps"].values():
        for entry in entries:
            kernel = entry["tile"].pop("kernel", "tiled")
            if kernel != "tiled":
                raise ValueError(f"format version 1 has no kernel {kernel!r}")
            entry["tile"] = {"kernel": "grouped", **entry["tile"]}
    table["format_version"] = 2


def measured_configs(table: dict[str, Any]) -> MeasuredConfigs:
    """Return the configs in a table's JSON. Raise ValueError if it has no entries, or if one cannot run."""
    if not any(table["steps"].values()):
        raise ValueError("it has no entries")
    measured: MeasuredConfigs = {}
    for role_name, entries in table["steps"].items():
        for entry in entries:
            if "reduction_order" in entry:
                continue
            rows_per_expert = float(entry["rows_per_expert"])
            config = GemmConfig(**{TILE_KEYS[key]: value for key, value in entry["tile"].items()})
            if not (0 < rows_per_expert < math.inf and "kernel" in entry["tile"] and _is_valid(config)):
                raise ValueError(f"no kernel runs {entry['tile']} at {rows_per_expert} rows per expert")
            measured.setdefault(role_name, {}).setdefault(rows_per_expert, {})[config.kernel] = config
    return measured


def _is_valid(config: GemmConfig) -> bool:
    if config.kernel not in VALID_SIZES or not isinstance(config.swap_ab, bool):
        return False
    sizes = vars(config)
    return all(type(sizes[name]) is int and sizes[name] in valid for name, valid in VALID_SIZES[config.kernel].items())


def table_entry(rows_per_expert: float, config: GemmConfig, us: float, heuristic_us: float) -> TableEntry:
    """Return a measurement as it is stored."""
    return {
        "rows_per_expert": rows_per_expert,
        "tile": {key: getattr(config, field) for key, field in TILE_KEYS.items()},
        "us": round(us, 1),
        "heuristic_us": round(heuristic_us, 1),
    }


def write_table(path: Path, measured_with: dict[str, Any], entries_by_role: dict[str, list[TableEntry]]) -> None:
    """Write a table with one entry to a line. It replaces `path` atomically."""
    header = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, "measured_with": measured_with})
    steps = ",\n".join(
        f"{json.dumps(role_name)}: [\n " + ",\n ".join(map(json.dumps, entries)) + "]"
        for role_name, entries in entries_by_role.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(header.removesuffix("}") + ',\n"steps": {\n' + steps + "}}\n")
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
