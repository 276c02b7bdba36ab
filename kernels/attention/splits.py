"""How attention splits a query's keys: among decode's programs, and in the fixed order of `batch_invariant`.

In the fixed order, decode, prefill and the update give a query the same bits, because they all do this:

1. Tiles of keys have one size, and begin at its multiples in the sequence.
2. Splits begin at fixed positions too. Each one runs the online softmax over its tiles, from an empty state.
3. The splits are merged one by one, in ascending order, into the state of the sink.

Decode writes each split's state for `merge.py`, and the other kernels merge as they go. Splits grow with the position,
so that decode has few of them to hold: the first 1,024 tokens make eight, and each doubling after that four more.
"""

from typing import Any

import triton
import triton.language as tl

from .kv_store import BLOCK_SIZE

MIN_SPLIT_SIZE = tl.constexpr(128)  # A shorter split of a shared prefix would write more than it reads.
OCTAVE_BITS = tl.constexpr(2)  # 2**OCTAVE_BITS fixed splits lie between a position and its double.


def order_options(batch_invariant: bool) -> dict[str, Any]:
    """Return the launch arguments for the order. Left to itself, the compiler fuses other products in each kernel."""
    return {"BATCH_INVARIANT": True, "enable_fp_fusion": False} if batch_invariant else {"BATCH_INVARIANT": False}


def num_fixed_splits(num_keys: int) -> int:
    """Return how many fixed splits hold the first `num_keys` positions."""
    unit = (num_keys - 1) // MIN_SPLIT_SIZE.value
    shift = max(unit.bit_length() - 1 - OCTAVE_BITS.value, 0)
    return (shift << OCTAVE_BITS.value) + (unit >> shift) + 1


@triton.jit
def _doublings(position):
    """Return how often the size of the fixed splits has doubled before `position`."""
    exponent = (tl.cast(position // MIN_SPLIT_SIZE, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(exponent - OCTAVE_BITS, 0)


@triton.jit
def fixed_split(position):
    """Return the number of the fixed split that holds `position`."""
    shift = _doublings(position)
    return (shift << OCTAVE_BITS) + (tl.cast(position, tl.int32) // MIN_SPLIT_SIZE >> shift)


@triton.jit
def fixed_split_start(position):
    """Return the first position of the fixed split that holds `position`."""
    shift = _doublings(position)
    return (tl.cast(position, tl.int32) // MIN_SPLIT_SIZE >> shift << shift) * MIN_SPLIT_SIZE


@triton.jit
def start_of_split(split):
    """Return the first position of the fixed split with this number."""
    split = tl.cast(split, tl.int32)
    shift = tl.maximum((split >> OCTAVE_BITS) - 1, 0)
    return ((split - (shift << OCTAVE_BITS)) << shift) * MIN_SPLIT_SIZE


@triton.jit
def enters_next_split(start, begin):
    """Return whether a loop that began at `begin` leaves one fixed split for the next with its tile at `start`."""
    return (start > begin) & (fixed_split_start(start) == start)


@triton.jit
def num_visible_keys(seq_len, NUM_SELECTED: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """Return how many keys the last token of a sequence has. Under a `KeySelection`, positions count only its keys."""
    if NUM_SELECTED > 0:
        seq_len = tl.minimum(seq_len, (NUM_SELECTED - 1) * GROUP_SIZE + seq_len % GROUP_SIZE)
    return seq_len


@triton.jit
def divide_keys(
    end, prefix_len, window, own_programs, prefix_programs, BLOCK_N: tl.constexpr, BATCH_INVARIANT: tl.constexpr
):
    """Divide a decoded sequence's keys, which end at `end`, among the programs of its group's prefix and its own.

    Return where the prefix ends and each program's share of it, and then where the other keys begin and their share.
    """
    prefix_len = fixed_split_start(prefix_len) if BATCH_INVARIANT else prefix_len // BLOCK_SIZE * BLOCK_SIZE
    prefix_size = tl.maximum(tl.cdiv(prefix_len, BLOCK_N * prefix_programs) * BLOCK_N, MIN_SPLIT_SIZE)
    own_begin = tl.maximum(tl.maximum(end - window, 0) // BLOCK_N * BLOCK_N, prefix_len)
    own_size = tl.maximum(tl.cdiv(end - own_begin, BLOCK_N * own_programs), 1) * BLOCK_N
    return prefix_len, prefix_size, own_begin, own_size


@triton.jit
def program_keys(program, begin, end, size, BATCH_INVARIANT: tl.constexpr):
    """Return the range of a program's keys, which may be empty. In the fixed order, it consists of whole splits."""
    first = begin + program * size
    stop = first + size
    if BATCH_INVARIANT:
        first = tl.where(first < end, tl.maximum(fixed_split_start(first), begin), end)
        stop = tl.where(stop < end, fixed_split_start(stop), end)
    return first, tl.minimum(stop, end)
