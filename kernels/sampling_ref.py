"""Gumbel-max sampling with a counter-based generator, in plain PyTorch: the reference for `sampling.py`.

Every token gets Gumbel noise from a hash of (seed, position, token), and the largest noisy logit wins. A sample thus
depends on nothing but its own sequence, and a rounding difference in the logits rarely changes it.
"""

import torch
from torch import Tensor

UINT32_MASK = 0xFFFFFFFF


def _fmix32(bits: Tensor) -> Tensor:
    """Hash 32-bit values, held in int64, with the finalizer of MurmurHash3."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & UINT32_MASK
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & UINT32_MASK
    return bits ^ (bits >> 16)


def gumbel_max_sample(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Sample a token from each row of softmax(`logits` [sequences, vocab_size]). `seeds` are non-negative int64."""
    tokens = torch.arange(logits.shape[1], device=logits.device)
    counter_start = _fmix32((seeds & UINT32_MASK) ^ _fmix32(positions.long()))[:, None]
    bits = _fmix32(_fmix32((tokens + counter_start) & UINT32_MASK) ^ (seeds[:, None] >> 32))
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    exponential = -torch.log1p(-uniform)
    return (logits - exponential.log()).argmax(1)
