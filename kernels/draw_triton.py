"""Counter-based sampling in one pass over the scores. `draw.py` explains it and is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _draw(scores, keys, positions, best_scores, best_tokens, vocabulary, BLOCK: tl.constexpr):
    """One program finds the winner among BLOCK tokens of one row."""
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + row)
    stream = _mix(key.to(tl.uint32) ^ _mix(tl.load(positions + row).to(tl.uint32)))
    bits = _mix(_mix(token.to(tl.uint32) + stream) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win through tiny waits, where 1 - uniform would lose its digits.
    wait = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
    noisy = tl.load(scores + row * vocabulary + token, token < vocabulary, other=-float("inf"))
    best, lane = tl.max(noisy - tl.log(tl.maximum(wait, 1e-30)), 0, return_indices=True)
    at = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(best_scores + at, best)
    tl.store(best_tokens + at, tl.minimum(tl.program_id(0) * BLOCK + lane, vocabulary - 1))


def draw(scores: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """One token per row from softmax(scores [rows, vocabulary]). `keys` are non-negative int64."""
    rows, blocks = len(scores), triton.cdiv(scores.shape[1], 2048)
    best_scores, best_tokens = scores.new_empty(rows, blocks), scores.new_empty(rows, blocks, dtype=torch.int64)
    _draw[blocks, rows](scores.contiguous(), keys, positions, best_scores, best_tokens, scores.shape[1], BLOCK=2048)
    return best_tokens.gather(1, best_scores.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _log_totals(scores, out, vocabulary, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    peak, totals = -1e30, tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, vocabulary, BLOCK, num_stages=3):
        some = tl.load(scores + row * vocabulary + start + lane, start + lane < vocabulary, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(some))
        peak, totals = new_peak, totals * tl.exp(peak - new_peak) + tl.exp(some - new_peak)
    tl.store(out + row, peak + tl.log(tl.sum(totals)))


def log_totals(scores: Tensor) -> Tensor:
    """`scores.logsumexp(1)`, in one pass."""
    out = scores.new_empty(len(scores))
    _log_totals[(len(scores),)](scores.contiguous(), out, scores.shape[1], BLOCK=4096, num_warps=8)
    return out
