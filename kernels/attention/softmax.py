"""The body of attention's loop over keys, an online softmax in base 2. The paged and the varlen kernels share it.

A row's state is its largest logit, the sum of its probabilities, and their weighted sum of values.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_LOGIT = tl.constexpr(-1e30)
NO_WINDOW = 2**30


@triton.jit
def scaled_logits(products, scale, softcap):
    """Turn the products of queries and keys into logits in base 2. `softcap` may be None."""
    if softcap is None:
        logits = products * (scale * LOG2_E)
    else:
        tanh = 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1
        logits = tanh * (softcap * LOG2_E)
    return logits


@triton.jit
def hide_outside(values, filler: tl.constexpr, index, first, last, is_at_edge):
    """Fill in where `index` is not from `first` to `last`, all of which broadcast to the tile.

    Only a tile at the edge of the causal mask or of a window has such places. The branch also hides from Triton that
    one dot feeds the next, so two warp groups on 64 rows share the first dot's columns, and do not both compute all.
    """
    if is_at_edge:
        values = tl.where((index >= first) & (index <= last), values, filler)
    return values


@triton.jit
def softmax_start(sinks, head, BLOCK_VALUE: tl.constexpr):
    """Return the state of each of the rows `head` before its first key. A sink is one more logit, with a value of zero.

    The maximum is finite, so a row may see no key at all.
    """
    row_max = tl.full(head.shape, NO_LOGIT, tl.float32)
    row_sum = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_sum += 1.0
    return row_max, row_sum, tl.zeros((head.shape[0], BLOCK_VALUE), tl.float32)


@triton.jit
def _fixed_point_sum(probs):
    """Sum each row of values from 0 to 1 as integers, so that the order of the threads cannot change the result."""
    # From 1 to 2, the bits of a float count steps of 2**-23.
    steps = (probs + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(steps, 1).to(tl.float32) * (1 / 2**23)


@triton.jit
def softmax_step(logits, v, row_max, row_sum, acc, BATCH_INVARIANT: tl.constexpr):
    """Take in masked logits [BLOCK_M, BLOCK_N] and their values. A row that sees none of them keeps its very bits."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    probs = tl.exp2(logits - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = tl.fma(row_sum, rescale, _fixed_point_sum(probs) if BATCH_INVARIANT else tl.sum(probs, 1))
    acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum, acc


@triton.jit
def softmax_restart(row_max):
    """Return the maximum that makes a state empty: from then on, its sum and accumulator have a weight of zero.

    To clear the accumulator itself between two of Hopper's matrix instructions would make all of them synchronous.
    """
    return tl.full(row_max.shape, NO_LOGIT, tl.float32)


@triton.jit
def softmax_merge(total_max, total_sum, total, row_max, row_sum, acc):
    """Take the state of one more split into that of the splits before it. An empty split changes no bit."""
    new_max = tl.maximum(total_max, row_max)
    rescale = tl.exp2(total_max - new_max)
    weight = tl.exp2(row_max - new_max)
    total_sum = tl.fma(total_sum, rescale, row_sum * weight)
    total = tl.fma(total, tl.broadcast_to(rescale[:, None], total.shape), acc * weight[:, None])
    return new_max, total_sum, total


@triton.jit
def softmax_finish(row_max, row_sum, acc):
    """Return the output and its log-sum-exp in base 2."""
    row_sum = tl.maximum(row_sum, 1e-30)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)
