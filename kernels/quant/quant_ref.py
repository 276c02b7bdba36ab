"""Quantize and dequantize in plain PyTorch. Loading and export use these, and they are the reference for `quant.py`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..operands import Weight

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_MAX = 6.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_BIAS = 127
# The rows and columns of a weight that one scale covers.
SCALE_BLOCKS = {"fp8": (128, 128), "nvfp4": (1, 16), "mxfp4": (1, 32)}
# W8A8 gives each token a scale for this many columns, to match the weight's blocks.
ACTIVATION_GROUP_SIZE = 128


def dequantize(weight: Weight, expert: int) -> Tensor:
    """Return one expert's matrix [N, K]: as it is if plain, and otherwise in fp32."""
    data = weight.data[expert]
    if weight.scale is None:
        return data
    _, n, k = weight.shape
    block_n, block_k = weight.block
    part_rows = n // weight.parts
    # Each branch leaves `values` [N, K] and `scale` [N, K blocks].
    scale = weight.scale[expert]
    if weight.format == "fp8":
        values = _e4m3_to_fp32(data)
        scale = scale.unflatten(0, (weight.parts, -1)).repeat_interleave(block_n, 1)
        scale = scale[:, :part_rows].flatten(0, 1)
    else:
        values = _e2m1_to_fp32(data).view(n, k)
        if weight.global_scale is None:
            scale = torch.exp2(scale.float() - E8M0_BIAS)
        else:
            scale = _e4m3_to_fp32(scale) * weight.global_scale[expert].repeat_interleave(part_rows)[:, None]
    if k % block_k:
        return values.mul_(scale.repeat_interleave(block_k, 1)[:, :k])
    return values.view(n, -1, block_k).mul_(scale[..., None]).view(n, k)


def _e4m3_to_fp32(data: Tensor) -> Tensor:
    """Convert E4M3 bytes through a lookup table, because CPUs convert FP8 one value at a time."""
    table = torch.arange(256, dtype=torch.uint8, device=data.device).view(E4M3).float()
    return table.index_select(0, data.flatten().int()).view(data.shape)


def _e2m1_to_fp32(data: Tensor) -> Tensor:
    """Convert bytes of two E2M1 values each to [bytes, 2], through a lookup table."""
    nibble = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], device=data.device)
    table = torch.stack([nibble.repeat(16), nibble.repeat_interleave(16)], 1)
    return table.index_select(0, data.flatten().int())


def quantize(matrices: Tensor, format: str, parts: int = 1) -> Weight:
    """Quantize [E, N, K], rounding to nearest. The workspace is several fp32 copies of the input.

    CUDA divides by a Python scalar through its reciprocal. The scales do so on every device, so that an export on the
    CPU gets the bytes that were trained on.
    """
    values = matrices.float().unflatten(1, (parts, -1))
    if format == "fp8":
        return _quantize_fp8(values)
    return _quantize_fp4(values, format)


def _quantize_fp8(values: Tensor) -> Weight:
    """Quantize fp32 [E, parts, N / parts, K] to block FP8."""
    _, parts, part_rows, k = values.shape
    block_n, block_k = SCALE_BLOCKS["fp8"]
    padded = pad(values, (0, -k % block_k, 0, -part_rows % block_n))
    blocks = padded.unflatten(3, (-1, block_k)).unflatten(2, (-1, block_n))
    scale = _one_if_zero(blocks.abs().amax((3, 5), keepdim=True) * (1 / E4M3_MAX))
    quantized = (blocks / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
    data = quantized.flatten(4, 5).flatten(2, 3)[:, :, :part_rows, :k].flatten(1, 2).contiguous()
    return Weight(data, "fp8", scale.squeeze((3, 5)).flatten(1, 2), None, SCALE_BLOCKS["fp8"], parts)


def _quantize_fp4(values: Tensor, format: str) -> Weight:
    """Quantize fp32 [E, parts, N / parts, K] to NVFP4 or MXFP4."""
    _, parts, _, k = values.shape
    _, group_size = SCALE_BLOCKS[format]
    if k % group_size:
        raise ValueError(f"{format} needs an input width that is a multiple of {group_size}, not {k}")
    groups = values.unflatten(-1, (-1, group_size))
    amax = groups.abs().amax(-1)
    global_scale = None
    if format == "nvfp4":
        global_scale = _one_if_zero(amax.amax((2, 3)) * (1 / (E2M1_MAX * E4M3_MAX)))
        e4m3_scale = (amax * (1 / E2M1_MAX) / global_scale[..., None, None]).clamp(max=E4M3_MAX).to(E4M3)
        scale = e4m3_scale.float() * global_scale[..., None, None]
        stored_scale = e4m3_scale.view(torch.uint8)
    else:
        exponent = (amax * (1 / E2M1_MAX)).log2().ceil().clamp(-126, 127)
        scale = torch.exp2(exponent)
        stored_scale = (exponent + E8M0_BIAS).to(torch.uint8)
    scaled = (groups / _one_if_zero(scale)[..., None]).flatten(-2).flatten(1, 2)
    magnitude = scaled.abs()
    # The index into E2M1_VALUES, whose step is 0.5 up to 2, then 1 up to 4, then 2. round() sends ties to even.
    index = torch.where(magnitude < 2, magnitude * 2, torch.where(magnitude < 4, magnitude + 2, magnitude / 2 + 4))
    nibbles = index.round_().clamp_(max=7).to(torch.uint8) | ((scaled < 0).to(torch.uint8) << 3)
    data = nibbles[..., ::2] | (nibbles[..., 1::2] << 4)
    return Weight(data, format, stored_scale.flatten(1, 2), global_scale, SCALE_BLOCKS[format], parts)


def fake_quantize_activations(x: Tensor) -> Tensor:
    """Quantize `x` [M, K] to FP8 as the W8A8 kernels do, and dequantize it again to fp32."""
    k = x.shape[1]
    groups = pad(x.float(), (0, -k % ACTIVATION_GROUP_SIZE)).unflatten(1, (-1, ACTIVATION_GROUP_SIZE))
    scale = _one_if_zero(groups.abs().amax(-1, keepdim=True) / E4M3_MAX)
    return ((groups / scale).to(E4M3).float() * scale).flatten(1)[:, :k]


def _one_if_zero(scale: Tensor) -> Tensor:
    """Make the scale of a block of zeros safe to divide by."""
    return torch.where(scale > 0, scale, 1.0)
