"""Counter-based sampling in plain PyTorch: the twin of `draw_triton.py`.

Every token gets Gumbel noise from a hash of (row key, position, token), and the highest noisy score wins.
A draw so depends on nothing but its own row, and a rounding difference in the scores rarely changes it.
"""

import torch
from torch import Tensor

LOW = 0xFFFFFFFF


def _mix(bits: Tensor) -> Tensor:
    """The 32-bit finaliser of MurmurHash3, in int64."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & LOW
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & LOW
    return bits ^ bits >> 16


def draw(scores: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """One token per row from softmax(scores [rows, vocabulary]). `keys` are non-negative int64."""
    stream = _mix(keys & LOW ^ _mix(positions.long()))[:, None]
    bits = _mix(_mix(torch.arange(scores.shape[1], device=scores.device) + stream & LOW) ^ keys[:, None] >> 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return (scores - (-torch.log1p(-uniform)).log()).argmax(1)
