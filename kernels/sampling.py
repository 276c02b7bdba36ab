"""Gumbel-max sampling and logsumexp, each in one pass over the logits. `sampling_ref.py` is the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .int_math import cdiv
from .launch import launch

SAMPLE_BLOCK = 2048


@triton.jit
def _fmix32(bits):
    """Hash uint32 values with the finalizer of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_max_kernel(
    logits_ptr,  # [sequences, vocab_size]
    seeds_ptr,  # int64 [sequences]
    positions_ptr,  # [sequences]
    block_max_ptr,  # Output, [sequences, blocks]
    block_argmax_ptr,  # Output, [sequences, blocks]
    vocab_size,
    BLOCK: tl.constexpr,
):
    """Add Gumbel noise to the logits, and find the largest in each block of the vocabulary.

    Grid: (blocks, sequences). One program handles BLOCK tokens of one sequence. No PDL.
    """
    sequence = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    seed = tl.load(seeds_ptr + sequence)
    counter_start = _fmix32(seed.to(tl.uint32) ^ _fmix32(tl.load(positions_ptr + sequence).to(tl.uint32)))
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) + counter_start) ^ (seed >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform). Unlikely tokens win through tiny values, where 1 - uniform would lose its digits, so those take
    # the Taylor series.
    exponential = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
    logits = tl.load(logits_ptr + sequence * vocab_size + tokens, tokens < vocab_size, other=-float("inf"))
    block_max, lane = tl.max(logits - tl.log(tl.maximum(exponential, 1e-30)), 0, return_indices=True)
    offset = sequence * tl.num_programs(0) + tl.program_id(0)
    tl.store(block_max_ptr + offset, block_max)
    tl.store(block_argmax_ptr + offset, tl.minimum(tl.program_id(0) * BLOCK + lane, vocab_size - 1))


def gumbel_max_sample(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Sample a token from each row of softmax(`logits` [sequences, vocab_size]). `seeds` are non-negative int64."""
    num_sequences, vocab_size = logits.shape
    num_blocks = cdiv(vocab_size, SAMPLE_BLOCK)
    block_max = logits.new_empty(num_sequences, num_blocks)
    block_argmax = logits.new_empty(num_sequences, num_blocks, dtype=torch.int64)
    launch(_gumbel_max_kernel, num_blocks, num_sequences)(
        logits_ptr=logits.contiguous(),
        seeds_ptr=seeds,
        positions_ptr=positions,
        block_max_ptr=block_max,
        block_argmax_ptr=block_argmax,
        vocab_size=vocab_size,
        BLOCK=SAMPLE_BLOCK,
    )
    return block_argmax.gather(1, block_max.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _logsumexp_kernel(
    logits_ptr,  # [sequences, width]
    out_ptr,  # [sequences, blocks]
    width,
    BLOCK: tl.constexpr,
):
    """Compute the logsumexp of each block of a row.

    Grid: (blocks, sequences). One program handles BLOCK values of one sequence. No PDL.
    """
    sequence = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + sequence * width + columns, columns < width, other=-float("inf"))
    largest = tl.maximum(tl.max(logits), -1e30)  # Finite, so that a block of -inf gives no NaN.
    result = largest + tl.log(tl.sum(tl.exp(logits - largest)))
    tl.store(out_ptr + sequence * tl.num_programs(0) + tl.program_id(0), result)


def logsumexp(logits: Tensor) -> Tensor:
    """Return `logits.logsumexp(1)`: that of the blocks' own, so that even one row is spread over the GPU."""
    num_sequences, width = logits.shape
    num_blocks = cdiv(width, SAMPLE_BLOCK)
    out = logits.new_empty(num_sequences, num_blocks)
    launch(_logsumexp_kernel, num_blocks, num_sequences)(
        logits_ptr=logits.contiguous(), out_ptr=out, width=width, BLOCK=SAMPLE_BLOCK
    )
    return out[:, 0] if num_blocks == 1 else logsumexp(out)
