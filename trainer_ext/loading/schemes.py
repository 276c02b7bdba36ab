"""What a checkpoint's `quantization_config` says about its weights."""

from dataclasses import dataclass
from typing import Any

from ..messages import InputError

WHOLE = 0  # A side of a block that spans the matrix.
TENSOR, CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
KNOWN = "block FP8, compressed-tensors FP8, NVFP4 and MXFP4, ModelOpt FP8 and NVFP4, and gpt-oss's MXFP4"


@dataclass(frozen=True)
class Scheme:
    """`fp8_blocks` are the rows and columns that an FP8 scale may cover.

    Which layers are quantised is read from the stored tensors, since each tool spells its list of exceptions
    in its own way.
    """

    format: str
    fp8_blocks: tuple[tuple[int, int], ...] = ()


def read_scheme(settings: dict[str, Any]) -> Scheme:
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    if method == "fp8" and settings.get("fmt", "e4m3") == "e4m3":
        return Scheme("fp8", (_block(settings.get("weight_block_size") or TENSOR),))
    if method == "mxfp4":
        return Scheme("mxfp4")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method in ("modelopt", None) and (algorithm := settings.get("quantization", settings).get("quant_algo")):
        if algorithm in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"):
            return Scheme("nvfp4", (TENSOR, CHANNEL))
        if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return Scheme("fp8", (TENSOR, CHANNEL))
        method = f"modelopt {algorithm}"
    raise _unknown(f"fp8 {settings['fmt']}" if method == "fp8" else method)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise _unknown("compressed-tensors with transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unknown(f"compressed-tensors {sparsity}")
    formats, blocks = set(), []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
        grouped = {("float", 4, "tensor_group", 16): "nvfp4", ("float", 4, "group", 32): "mxfp4"}
        if kind[:2] == ("float", 8) and kind[2] in ("tensor", "channel", "block"):
            formats.add("fp8")
            blocks.append({"tensor": TENSOR, "channel": CHANNEL}.get(kind[2]) or _block(weights.get("block_structure")))
        elif format := grouped.get((*kind, weights.get("group_size"))):  # type: ignore[arg-type]
            formats.add(format)
        else:
            raise _unknown("compressed-tensors {}{} by {}".format(*kind))
    if not formats:
        raise _unknown("compressed-tensors with no weight scheme")
    return Scheme(max(formats), tuple(blocks))


def _block(sides: Any) -> tuple[int, int]:
    if not (isinstance(sides, list | tuple) and len(sides) == 2 and all(type(n) is int and n >= 0 for n in sides)):
        raise _unknown(f"fp8 with blocks of {sides!r}")
    return sides[0], sides[1]


def _unknown(scheme: object) -> InputError:
    return InputError(
        f"The checkpoint's quantisation scheme, {scheme}, is not supported. These are: {KNOWN}. Or load the bf16"
        " checkpoint with weight_format=fp8 or nvfp4."
    )
