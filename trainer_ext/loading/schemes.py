"""What a checkpoint's `quantization_config` says about its weights."""

from dataclasses import dataclass
from typing import Any

from ..errors import InputError

WHOLE = 0  # A side of a block that spans the matrix.
TENSOR, CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
MAX_BLOCK_SIDE = 2**16  # Published blocks have 128 or 32. Decoding repeats a scale this many times.
E4M3_NAMES = (None, "e4m3", "e4m3fn", "float8_e4m3fn")
KNOWN = "block FP8, compressed-tensors FP8, NVFP4 and MXFP4, ModelOpt FP8 and NVFP4, and transformers' MXFP4"


@dataclass(frozen=True)
class Scheme:
    """`format` is the narrowest in the checkpoint. `fp8_blocks` are the rows and columns that an FP8 scale may cover.

    Which layers are quantized is read from the stored tensors, since each tool spells its list of exceptions
    in its own way.
    """

    format: str
    fp8_blocks: tuple[tuple[int, int], ...] = ()


def read_scheme(settings: dict[str, Any], expert_dtype: str | None = None) -> Scheme:
    """Read a `quantization_config`. `expert_dtype` is a model config's, for experts in a format of their own."""
    try:
        return _read_scheme(settings, expert_dtype)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint's quantization settings are malformed: {error!r}") from error


def _read_scheme(settings: dict[str, Any], expert_dtype: str | None) -> Scheme:
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    if method == "fp8" and settings.get("fmt") in E4M3_NAMES:
        blocks = (_block(settings.get("weight_block_size") or TENSOR),)
        return Scheme("mxfp4" if expert_dtype == "fp4" else "fp8", blocks)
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
    is_pair = isinstance(sides, list | tuple) and len(sides) == 2
    if not (is_pair and all(type(side) is int and 0 <= side <= MAX_BLOCK_SIDE for side in sides)):
        raise _unknown(f"fp8 with blocks of {sides!r}")
    return sides[0], sides[1]


def _unknown(scheme: object) -> InputError:
    return InputError(
        f"The checkpoint's quantization scheme, {scheme}, is not supported. These are: {KNOWN}. Or load the bf16"
        " checkpoint with weight_format=fp8 or nvfp4."
    )
