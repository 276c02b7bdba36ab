"""Find a checkpoint's files, in a folder or on the Hub, and read its JSON files within limits."""

import json
import re
from pathlib import Path
from typing import Any

from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from ..errors import InputError

MAX_JSON_BYTES = 256 * 2**20  # An index takes about 100 bytes a tensor, and the largest models have a few 100,000.
MAX_LAYERS = 1024  # Published models have fewer than 200. Each is built before any weight is looked at.
MAX_EXPERTS = 2**16  # In one layer. Published models have at most a few thousand.
MAX_NESTING = 32  # A quantization scheme inside a text config is 6 deep.

_COUNT_LIMITS = {
    re.compile(r"(num|n)_(\w+_)?layers?|depth"): MAX_LAYERS,
    re.compile(r"(\w+_)?(num|n)_(\w+_)?experts"): MAX_EXPERTS,
}


def find_file(name: str, filename: str, hub: dict[str, Any]) -> Path | None:
    """Return the local path of one of a checkpoint's files, or None if it has none. `hub` are download options."""
    try:
        path = cached_file(
            name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **hub,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{filename} of the model {name} cannot be read: {error}") from error
    return None if path is None else Path(path)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than {MAX_JSON_BYTES // 2**20} MiB, the limit for a model's JSON files.")
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a model's config, and refuse counts of layers or experts that would take forever to build."""
    settings = read_json(path)
    _check_counts(path, settings, depth=1)
    return settings


def _check_counts(path: Path, value: object, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{path} is nested more than {MAX_NESTING} deep, which is the limit.")
    if isinstance(value, list):
        for item in value:
            _check_counts(path, item, depth + 1)
    if isinstance(value, dict):
        for key, item in value.items():
            for pattern, limit in _COUNT_LIMITS.items():
                if isinstance(item, int) and item > limit and pattern.fullmatch(key):
                    raise InputError(f"{path} has {key}={item}, and the limit is {limit}.")
            _check_counts(path, item, depth + 1)


def safetensors_files(name: str, hub: dict[str, Any], variant: str | None = None) -> list[str]:
    """Return the safetensors files that transformers would load, downloaded. Other formats give none."""
    suffix = f".{variant}" if variant else ""
    if single := find_file(name, f"model{suffix}.safetensors", hub):
        return [str(single)]
    index_path = find_file(name, f"model.safetensors.index{suffix}.json", hub)
    if index_path is None:
        return []
    index = read_json(index_path)
    shards = index.get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(shard, str) for shard in shards.values())):
        raise InputError(f"{index_path} needs a `weight_map` from each tensor's name to its file.")
    if not isinstance(index.get("metadata"), dict):
        raise InputError(f"{index_path} needs a `metadata` object, which may be empty.")
    try:
        return get_checkpoint_shard_files(name, str(index_path), **hub)[0]
    except (OSError, ValueError) as error:
        raise InputError(f"The files that {index_path} lists cannot be read: {error}") from error
