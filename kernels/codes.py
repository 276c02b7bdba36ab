"""Block FP8, NVFP4 and MXFP4 in plain PyTorch: the twin of the kernels' weight decoder, and its inverse."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .operands import Weight

E4M3 = torch.float8_e4m3fn
E4M3_MAX, E2M1_MAX = 448.0, 6.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCKS = {"fp8": (128, 128), "nvfp4": (1, 16), "mxfp4": (1, 32)}


def decode(weight: Weight, expert: int) -> Tensor:
    """One expert's matrix [out, in]: as it is if plain, and otherwise in fp32."""
    data = weight.data[expert]
    if weight.scale is None:
        return data
    scale, (_, rows, columns) = weight.scale[expert], weight.shape
    if weight.format == "fp8":
        values = _e4m3(data)
        scale = scale.unflatten(0, (weight.parts, -1)).repeat_interleave(weight.block[0], 1)
        scale = scale[:, : rows // weight.parts].flatten(0, 1)
    else:
        nibble = torch.tensor([*E2M1_VALUES, *(-v for v in E2M1_VALUES)], device=data.device)
        byte = torch.stack([nibble.repeat(16), nibble.repeat_interleave(16)], 1)
        values = byte.index_select(0, data.flatten().int()).view(rows, columns)
        if weight.part_scale is None:
            scale = torch.exp2(scale.float() - 127)
        else:
            scale = _e4m3(scale) * weight.part_scale[expert].repeat_interleave(rows // weight.parts)[:, None]
    if columns % weight.block[1]:
        return values.mul_(scale.repeat_interleave(weight.block[1], 1)[:, :columns])
    return values.view(rows, -1, weight.block[1]).mul_(scale[..., None]).view(rows, columns)


def _e4m3(codes: Tensor) -> Tensor:
    # A table look-up: CPUs convert FP8 one value at a time.
    table = torch.arange(256, dtype=torch.uint8, device=codes.device).view(E4M3).float()
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def encode(matrices: Tensor, format: str, parts: int = 1) -> Weight:
    """Round [E, out, in] to the nearest codes. The work space is several fp32 copies of the input."""
    values = matrices.float().unflatten(1, (parts, -1))
    if format == "fp8":
        return _encode_fp8(values)
    group = BLOCKS[format][1]
    if values.shape[-1] % group:
        raise ValueError(f"{format} needs an input width that is a multiple of {group}, not {values.shape[-1]}")
    groups = values.unflatten(-1, (-1, group))
    peak, part_scale = groups.abs().amax(-1), None
    if format == "nvfp4":
        part_scale = _nonzero(peak.amax((2, 3)) / (E2M1_MAX * E4M3_MAX))
        stored = (peak / E2M1_MAX / part_scale[..., None, None]).clamp(max=E4M3_MAX).to(E4M3)
        scale, stored = stored.float() * part_scale[..., None, None], stored.view(torch.uint8)
    else:
        exponent = (peak / E2M1_MAX).log2().ceil().clamp(-126, 127)
        scale, stored = torch.exp2(exponent), (exponent + 127).to(torch.uint8)
    scaled = (groups / _nonzero(scale)[..., None]).flatten(-2).flatten(1, 2)
    size = scaled.abs()
    # The grid's step is 0.5 up to 2, then 1 up to 4, then 2. round() sends ties to the even code.
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round_().clamp_(max=7)
    nibbles = codes.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    data = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return Weight(data, format, stored.flatten(1, 2), part_scale, BLOCKS[format], parts)


def _encode_fp8(values: Tensor) -> Weight:
    (_, parts, rows, columns), (high, wide) = values.shape, BLOCKS["fp8"]
    blocks = pad(values, (0, -columns % wide, 0, -rows % high)).unflatten(3, (-1, wide)).unflatten(2, (-1, high))
    scale = _nonzero(blocks.abs().amax((3, 5), keepdim=True) / E4M3_MAX)
    codes = (blocks / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
    data = codes.flatten(4, 5).flatten(2, 3)[:, :, :rows, :columns].flatten(1, 2).contiguous()
    return Weight(data, "fp8", scale.squeeze((3, 5)).flatten(1, 2), None, BLOCKS["fp8"], parts)


def round_activations(x: Tensor) -> Tensor:
    """`x` [rows, in] as the FP8-activation kernel sees it: E4M3 with a scale per 128 columns of a row."""
    groups = pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scale = _nonzero(groups.abs().amax(-1, keepdim=True) / E4M3_MAX)
    return ((groups / scale).to(E4M3).float() * scale).flatten(1)[:, : x.shape[1]]


def _nonzero(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, scale, 1.0)
