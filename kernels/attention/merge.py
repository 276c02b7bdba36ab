"""The kernel that merges the states of decode's splits."""

import triton
import triton.language as tl

from ..launch import gdc_launch_dependents, gdc_wait
from .softmax import NO_LOGIT, softmax_finish, softmax_merge, softmax_start
from .splits import divide_keys, fixed_split, num_visible_keys


@triton.jit(do_not_specialize=["window", "own_programs", "prefix_programs", "max_splits"])
def _merge_kernel(
    partials,
    partial_stats,
    out,
    sinks,
    seq_lens,
    prefix_lens,
    window,
    own_programs,
    prefix_programs,
    max_splits,
    NUM_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Merge the splits that `_decode_attention_kernel` has written, in ascending order.

    partials: [sequences, NUM_HEADS, max_splits, VALUE_DIM]. partial_stats: [.., 2].
    out: [sequences, NUM_HEADS, VALUE_DIM].
    Grid: (NUM_HEADS / BLOCK_HEADS, sequences). One program takes BLOCK_HEADS heads of one sequence.
    Synchronization: reads the metadata, and then waits for attention (PDL). The next kernel may start at once.
    """
    gdc_launch_dependents(USE_PDL)
    seq = tl.program_id(1)
    num_keys = num_visible_keys(tl.load(seq_lens + seq), NUM_SELECTED, GROUP_SIZE)
    if BATCH_INVARIANT:
        first_split = fixed_split(tl.maximum(num_keys - window, 0))
        end_split = fixed_split(num_keys - 1) + 1
    else:
        prefix_len = tl.zeros((), tl.int32) if prefix_lens is None else tl.load(prefix_lens + seq)
        prefix_len, prefix_size, own_begin, own_size = divide_keys(
            num_keys, prefix_len, window, own_programs, prefix_programs, BLOCK_N, False
        )
        first_split = 0
        end_split = tl.cdiv(prefix_len, prefix_size) + tl.cdiv(num_keys - own_begin, own_size)
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    vector = seq.to(tl.int64) * NUM_HEADS + head
    column = tl.arange(0, BLOCK_VALUE)[None, :]
    if first_split < end_split:  # Always. It keeps the compiler from moving the divisions above behind the wait.
        gdc_wait(USE_PDL)
    total_max, total_sum, total = softmax_start(sinks, head, BLOCK_VALUE)
    for start in range(first_split, end_split, BLOCK_SPLITS):
        # All the loads come first, so that they are in flight together.
        states = ()  # type: tuple
        for step in tl.static_range(BLOCK_SPLITS):
            split = start + tl.full((BLOCK_HEADS,), step, tl.int32)
            partial = vector * max_splits + start + step
            is_written = split < end_split
            row_max = tl.load(partial_stats + 2 * partial, is_written, other=NO_LOGIT)
            row_sum = tl.load(partial_stats + 2 * partial + 1, is_written, other=0.0)
            acc = tl.load(
                partials + partial[:, None] * VALUE_DIM + column, is_written[:, None] & (column < VALUE_DIM), other=0.0
            )
            states += ((row_max, row_sum, acc),)
        for step in tl.static_range(BLOCK_SPLITS):
            row_max, row_sum, acc = states[step]
            total_max, total_sum, total = softmax_merge(total_max, total_sum, total, row_max, row_sum, acc)
    output, _ = softmax_finish(total_max, total_sum, total)
    tl.store(out + vector[:, None] * VALUE_DIM + column, output, column < VALUE_DIM)
