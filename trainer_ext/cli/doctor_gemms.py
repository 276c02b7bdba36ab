"""`doctor`'s report of the kernel and tile that each GEMM gets, and of where they come from."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

from ..kernels.gemm.skinny_limits import max_decode_tokens
from ..platforms.capabilities import choose_backend, device_info
from ..platforms.device import Device
from ..platforms.gemm_selection import gemm_selector
from ..tuning.candidates import FORWARD_TOKENS, roles_to_tune
from ..tuning.layer import Layer


def describe_layers(layers: list[Layer], device: Device, rank: int, expert_rank: int) -> dict[str, Any]:
    """Return the report's `tables`, for adapters of `rank` on dense layers and of `expert_rank` on experts."""
    report: dict[str, Any] = {}
    for layer in layers:
        shape = layer.shape
        name = "experts" if shape.num_experts else f"dense N={shape.n},K={shape.k}"
        if name in report:
            name = f"experts E={shape.num_experts},N={shape.n}" if shape.num_experts else name
            name += f", {shape.format} with a bias" if layer.bias else f", {shape.format}"
        report[name] = _describe_layer(layer, device, expert_rank if shape.num_experts else rank)
    return report


def _describe_layer(layer: Layer, device: Device, rank: int) -> dict[str, Any]:
    """Ask the launcher's selector. A table is named as `file` only if some GEMM takes a config from it."""
    if choose_backend(device, "bf16").backend != "triton":
        return {"file": None, "match": "heuristic", "unused_file": None, "gemms": {}, "skinny_tokens": 0}
    selector = gemm_selector(layer.shape, device_info(device), layer.dtype.itemsize)
    gemms: dict[str, list[dict[str, Any]]] = {}
    roles = list(roles_to_tune(layer.shape, selector.device_info))
    for role in roles:
        gemms[role.name] = []
        for num_tokens in FORWARD_TOKENS:
            config, _, from_table = selector.choose(layer.problem(role, num_tokens, rank))
            source = "table" if from_table else "heuristic"
            gemms[role.name].append({"tokens": num_tokens, "source": source, **asdict(config)})
    kernels = {
        "gemms": gemms,
        "skinny_tokens": max_decode_tokens(layer.problem(roles[0], 1, rank), device_info(device)),
    }
    file = selector.table.path and selector.table.path.name
    if any(size["source"] == "table" for sizes in gemms.values() for size in sizes):
        return {"file": file, "match": selector.table.kind, "unused_file": None, **kernels}
    return {"file": None, "match": "heuristic", "unused_file": file, **kernels}


def layer_lines(name: str, entry: dict[str, Any]) -> list[str]:
    """Return a layer's entry as text, with one line for the GEMMs that get the same kernels from the same sources."""
    if not entry["gemms"]:
        return [f"  {name}: the PyTorch reference, which has no tiles"]
    if entry["file"]:
        source = f"{entry['match']} {entry['file']}"
    elif entry["unused_file"]:
        source = f"heuristic ({entry['unused_file']} has no entry that applies)"
    else:
        source = "heuristic"
    roles_by_text: dict[str, list[str]] = {}
    for role, sizes in entry["gemms"].items():
        roles_by_text.setdefault(_ranges(sizes), []).append(role)
    lines = [f"  {name}: {source}", *(f"    {', '.join(roles)}: {text}" for text, roles in roles_by_text.items())]
    if entry["skinny_tokens"]:
        lines.append(f"    in a decode step: skinny (no table) to {entry['skinny_tokens']} tokens")
    return lines


def _ranges(sizes: list[dict[str, Any]]) -> str:
    texts = []
    for (kernel, source), run in groupby(sizes, key=lambda size: (size["kernel"], size["source"])):
        *_, last = run
        limit = "" if last is sizes[-1] else f" to {last['tokens']:,} tokens"
        texts.append(f"{kernel} ({source}){limit}")
    return ", then ".join(texts)
