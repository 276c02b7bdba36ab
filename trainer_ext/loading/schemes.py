"""What a checkpoint's `quantization_config` says about its weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InputError


class ScaleBlock(NamedTuple):
    """The rows and columns of a weight that share one scale. 0 means all of them."""

    rows: int
    columns: int


PER_TENSOR = ScaleBlock(0, 0)
PER_CHANNEL = ScaleBlock(1, 0)
MAX_BLOCK_SIZE = 2**16  # Published blocks have 128 or 32. Dequantizing repeats a scale this many times.
# compressed-tensors' 4-bit float schemes, by strategy and group size.
FP4_FORMATS = {("tensor_group", 16): "nvfp4", ("group", 32): "mxfp4"}
E4M3_NAMES = (None, "e4m3", "e4m3fn", "float8_e4m3fn")
SUPPORTED = "block FP8, compressed-tensors FP8, NVFP4 and MXFP4, ModelOpt FP8 and NVFP4, and transformers' MXFP4"


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized. `format` is its narrowest, and `fp8_blocks` are what an FP8 scale may cover.

    Which layers are quantized is read from the stored tensors, since each tool spells its list of exceptions
    in its own way.
    """

    format: str
    fp8_blocks: tuple[ScaleBlock, ...] = ()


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
        blocks = (_block(settings.get("weight_block_size") or PER_TENSOR),)
        return Scheme("mxfp4" if expert_dtype == "fp4" else "fp8", blocks)
    if method == "mxfp4":
        return Scheme("mxfp4")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method in ("modelopt", None):
        algorithm = settings.get("quantization", settings).get("quant_algo")
        if algorithm in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"):
            return Scheme("nvfp4", (PER_TENSOR, PER_CHANNEL))
        if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return Scheme("fp8", (PER_TENSOR, PER_CHANNEL))
        if algorithm:
            raise _unsupported(f"modelopt {algorithm}")
    raise _unsupported(f"fp8 {settings['fmt']}" if method == "fp8" else method)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise _unsupported("compressed-tensors with transforms")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"compressed-tensors {sparsity}")
    formats = set()
    blocks = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        number_type = weights.get("type")
        bits = weights.get("num_bits")
        strategy = weights.get("strategy")
        grouping: Any = (strategy, weights.get("group_size"))
        if number_type == "float" and bits == 8 and strategy in ("tensor", "channel", "block"):
            formats.add("fp8")
            if strategy == "block":
                blocks.append(_block(weights.get("block_structure")))
            else:
                blocks.append(PER_TENSOR if strategy == "tensor" else PER_CHANNEL)
        elif number_type == "float" and bits == 4 and grouping in FP4_FORMATS:
            formats.add(FP4_FORMATS[grouping])
        else:
            raise _unsupported(f"compressed-tensors {number_type}{bits} by {strategy}")
    if not formats:
        raise _unsupported("compressed-tensors with no weight scheme")
    narrowest = next(format for format in ("nvfp4", "mxfp4", "fp8") if format in formats)
    return Scheme(narrowest, tuple(blocks))


def _block(sizes: Any) -> ScaleBlock:
    """Check a block size that a config gives."""
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not (is_pair and all(type(size) is int and 0 <= size <= MAX_BLOCK_SIZE for size in sizes)):
        raise _unsupported(f"fp8 with blocks of {sizes!r}")
    return ScaleBlock(*sizes)


def _unsupported(scheme: object) -> InputError:
    return InputError(
        f"The checkpoint's quantization scheme, {scheme}, is not supported. Supported: {SUPPORTED}. Or load the bf16"
        " checkpoint with weight_format=fp8 or nvfp4."
    )
